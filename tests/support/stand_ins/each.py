"""A folder of adapters, with a preview, a subfolder and a duplicate."""

import shutil

from safetensors.torch import save_file

from tests.support import families


def save(root):
    (folder := root / "loras/styles").mkdir(parents=True)
    adapter = families.lora({"blocks.0.self_attn.q": (8, 8)}, "diffusion_model.")
    save_file(adapter, folder / "ink.safetensors", {"modelspec.trigger_phrase": "ink wash"})
    (folder / "ink.png").write_bytes(b"a picture")
    shutil.copy(folder / "ink.safetensors", root / "loras/ink (1).safetensors")
