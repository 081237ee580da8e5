"""`--strip` takes out what tells of a machine or a dataset, and nothing that loading needs."""

import json

import pytest
from safetensors.torch import save_file

import lorafold
from tests.support import plain

PRIVATE = {
    "ss_datasets": '[{"subsets": [{"image_dir": "10_ink"}]}]',
    "ss_reg_dataset_dirs": "{}",
    "ss_bucket_info": '{"buckets": {}}',
    "ss_training_comment": "None",
    "ss_session_id": "1234",
    "ot_config": '{"concepts": []}',
    "workflow": '{"nodes": []}',
    "modelspec.tags": "ink,cat",
    "outputDir": "out",
    "wandb_run_name": "ink-3",
    "unix": "/home/ada/sd.safetensors",
    "short": "/workspace",
    "windows": "D:\\sd\\x",
    "forward": "c:/sd/x",
    "share": "\\\\nas\\models",
    "home": "~/x",
    "relative": "models/sd.ckpt",
    "bucket": "s3://private/x",
    "sentence": "trained from /mnt/ada/x for a day",
    "command": "train.py --out=/home/ada/out",
    "ss_huggingface_token": "abc",
    "login": "hf_" + "aB3" * 11,
    "mirror": "https://ada:sesame@example.org/x",
    "download": "https://example.org/x?type=Model&token=abc",
}
PUBLIC = {
    "format": "pt",
    "alpha": "16",
    "ss_caption_dropout_rate": "0.1",
    "ss_shuffle_caption": "True",
    "ss_keep_tokens": "1",
    "ss_sd_model_name": "flux1-dev.safetensors",
    "ss_optimizer": "bitsandbytes.optim.adamw.AdamW8bit(betas=0.9/0.99)",
    "ss_network_args": '{"algo":"lokr"}',
    "modelspec.architecture": "flux-1-dev/lora",
    "modelspec.implementation": "https://github.com/black-forest-labs/flux",
    "page": "https://example.org:8080/@ada?tokens=3",
    "modelspec.description": "ink and/or wash, 1/2/3",
    "modelspec.date": "2024/01/02",
    "modelspec.thumbnail": "data:image/jpeg;base64,/9j/4AAQ/x",
    "modelspec.trigger_phrase": "inkwash",
    "instance_prompt": "a photo of sks",
    "base_model_name_or_path": "org/toy",
    "config": '{"caption_channels": 4096, "tags": ["a"]}',
    "lora_adapter_metadata": '{"unet.target_modules": "./.*\\\\.q", "unet.r": 4}',
    "caption.dir.weight": "a",
}


@pytest.fixture
def stripped(tmp_path):
    def strip(header):
        save_file({"a": plain.noise(2)}, tmp_path / "a.safetensors", header)
        return lorafold.metadata(tmp_path / "a.safetensors", strip=True).metadata

    return strip


def test_only_the_private_entries_go(stripped):
    assert stripped(PRIVATE | PUBLIC) == PUBLIC


@pytest.mark.parametrize(
    ("key", "before", "after"),
    [
        ("ss_network_args", {"algo": "a", "down_weights": "/a/b.pt"}, {"algo": "a"}),
        ("ss_network_args", {"algo": "a", "preset": "/home/ada/p.toml"}, {"algo": "a"}),
        ("config", {"r": 4, "from": ["D:\\a"], "token": PRIVATE["login"]}, {"r": 4, "from": []}),
        (
            "lora_adapter_metadata",
            {"unet.base_model_name_or_path": "/home/ada/x", "unet.lora_alpha": 8},
            {"unet.lora_alpha": 8},
        ),
        (
            "config",
            {"vae": {"_name_or_path": f"C:\\hub\\models--org--toy\\snapshots\\{'a' * 40}"}},
            {"vae": {"_name_or_path": "org/toy"}},
        ),
        (
            "other",
            {"step": 3, "/home/ada": 1, "runs": ["C:\\a", "b"], "deep": {"dataset": "x"}},
            {"step": 3, "runs": ["b"], "deep": {}},
        ),
    ],
)
def test_an_entry_of_json_loses_only_its_private_fields(stripped, key, before, after):
    assert json.loads(stripped({key: json.dumps(before)})[key]) == after


def test_a_path_that_stays_in_what_loaders_read_is_warned_of(tmp_path):
    save_file({"a": plain.noise(2)}, tmp_path / "a.safetensors", {"config": "vae: /home/ada/v"})
    (warning,) = lorafold.metadata(tmp_path / "a.safetensors", strip=True).warnings
    assert "a path or a credential in config" in warning


def test_a_cards_datasets_and_run_lose_their_paths(job):
    (job.adapter / "README.md").write_text(
        "---\ndatasets:\n- /home/ada/a.json\n- org/set\n- data/b.jsonl\nlicense_link: LICENSE\n"
        "model-index:\n- name: /home/ada/out/\n  results: []\n---\nHello"
    )
    assert not lorafold.metadata(job.adapter, job.out, strip=True).warnings
    assert (job.out / "README.md").read_text() == (
        "---\ndatasets:\n- org/set\nlicense_link: LICENSE\n"
        "model-index:\n- name: out\n  results: []\n---\nHello"
    )


def test_a_token_leaves_a_config_and_is_warned_of_in_other_files(job):
    config = job.adapter / "tokenizer_config.json"
    config.write_text(json.dumps({"token": PRIVATE["login"], "eos_token": "</s>"}))
    (job.adapter / "train.sh").write_text(f"HF_TOKEN={PRIVATE['login']} python train.py")
    (warning,) = lorafold.metadata(job.adapter, job.out, strip=True).warnings
    assert "a credential in train.sh" in warning
    assert json.loads((job.out / config.name).read_text()) == {"eos_token": "</s>"}


def test_a_broken_pattern_is_quoted(job):
    with pytest.raises(lorafold.LorafoldError, match=r"--remove '\*path' is not a usable"):
        lorafold.metadata(job.adapter, remove=["^ss_", "*path"])
