"""A tiny language model with adapters, for the pages on the commands that write an adapter.

The adapters' singular values fall off as trained ones do, so that a lower rank has a modest error.
"""

import contextlib
import json
import random
import shutil

from safetensors.torch import load_file, save_file

import lorafold
from tests.support import pipelines, plain, single_files, widths

BASE = "toy-base"
RANK = 16
SHAPES = {"q_proj": (48, 48), "v_proj": (24, 48)}
TABLES = ("model.embed_tokens.weight", "lm_head.weight")


def pairs(seed):
    found = {}
    for block in range(2):
        for role, shape in SHAPES.items():
            up, down = single_files.pair(shape, RANK, 10 * seed + len(found), 0.8 + len(found) / 50)
            found[f"model.layers.{block}.self_attn.{role}"] = (up / 10, down / 10)
    return found


def save_adapter(folder, factors, whole=None, **config):
    settings = {"base_model_name_or_path": BASE, "lora_alpha": RANK, "target_modules": list(SHAPES)}
    plain.save_peft(folder, factors, whole, **settings | config)


def save_run(folder):
    """Each checkpoint moves `up` a third as far as the one before it did."""
    factors = pairs(0)
    for index, step in enumerate((100, 200, 300, 400)):
        save_adapter(folder / f"checkpoint-{step}", factors)
        moves, length = pairs(index + 2), 3 ** -(index + 0.5)
        factors = {n: (up + length * moves[n][0], down) for n, (up, down) in factors.items()}


def save_with_tables(root):
    weights = load_file(root / BASE / "model.safetensors")
    copies = {name: weights[name] for name in TABLES}
    save_adapter(root / "toy-with-copies", pairs(0), copies)
    table = weights[TABLES[0]]
    trained = {TABLES[0]: table + table.std() * plain.noise(*table.shape) / 2}
    save_adapter(root / "toy-with-table", pairs(0), trained)


def save_collection(root):
    """A PEFT folder, and a file with a preview, trigger words and a duplicate."""
    (styles := root / "toy-loras/styles").mkdir(parents=True)
    ink, _ = pipelines.adapter(pipelines.build("flux"), "transformer.", ranks=(8,))
    save_file(ink, styles / "ink.safetensors")
    (styles / "ink.json").write_text(json.dumps({"activation text": "ink wash"}))
    shutil.copy(styles / "ink.safetensors", styles / "wash.safetensors")
    shutil.copytree(root / "toy-adapter", root / "toy-loras/chat")


def save_downloads(root):
    """One adapter that is whole, and one that was cut short."""
    shutil.copytree(root / "toy-adapter", root / "toy-downloads/chat")
    whole = (root / "toy-loras/styles/ink.safetensors").read_bytes()
    (root / "toy-downloads/ink.safetensors").write_bytes(whole[:50_000])


def save_texts(root):
    """A few words are most of each text, as in real ones, so calibration has something to find."""
    words = [f"w{index}" for index in range(2, widths.VOCABULARY)]
    shares = [1 / place**2 for place in range(1, len(words) + 1)]
    for seed, name in enumerate(["toy-sample.txt", "toy-test.txt"]):
        (root / name).write_text(" ".join(random.Random(seed).choices(words, shares, k=2500)))


def save(root):
    widths.saved(widths.transformer("llama"), root / BASE)
    save_adapter(root / "toy-adapter", pairs(0))
    save_adapter(root / "toy-other", pairs(1))
    with contextlib.chdir(root):
        lorafold.merge(BASE, "toy-adapter", "toy-tuned")
    save_run(root / "toy-run")
    save_with_tables(root)
    save_collection(root)
    save_downloads(root)
    save_texts(root)
