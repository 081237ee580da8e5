"""An adapter with the notes that kohya's trainer leaves in its header."""

import json

from safetensors.torch import save_file

from tests.support import single_files

PRIVATE = {
    "ss_dataset_dirs": json.dumps({"10_ink": {"n_repeats": 10, "img_count": 24}}),
    "ss_tag_frequency": json.dumps({"10_ink": {"inkwash": 24, "my kitchen": 3}}),
    "ss_training_comment": "third try, do not share",
    "ss_sd_model_name": "C:\\Users\\ada\\models\\sdxl.safetensors",
}
PUBLIC = {
    "ss_network_module": "networks.lora",
    "ss_network_dim": "8",
    "ss_learning_rate": "0.0001",
    "modelspec.architecture": "stable-diffusion-xl-v1-base/lora",
}


def save(root):
    save_file(single_files.adapter(alpha=4.0), root / "trained.safetensors", PRIVATE | PUBLIC)
