"""An adapter that was saved with a trained embedding."""

import shutil

from safetensors.torch import load_file, save_file


def save(root):
    weights = (
        shutil.copytree(root / "my-adapter", root / "with-tables") / "adapter_model.safetensors"
    )
    name = "model.embed_tokens.weight"
    table = load_file(root / "base/model.safetensors")[name] + 0.01
    tensors = {key: tensor.clone() for key, tensor in load_file(weights).items()}
    save_file(tensors | {f"base_model.model.{name}": table}, weights)
