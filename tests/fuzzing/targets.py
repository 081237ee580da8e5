"""One for each parser. Given a folder, it saves sound files and returns a trial.

A trial damages one input at random and takes it through a whole command, since what a parser lets
pass may fail later.
"""

import io
import json
import math
import zipfile
from collections import OrderedDict
from unittest import mock

import torch
import yaml

import lorafold
from lorafold.dialects.single_file.keys import endings
from tests.fuzzing import mutations as mutate
from tests.support import native, plain, quantised, single_files

WIDTHS = {"F64": 8, "I64": 8, "F32": 4, "F16": 2, "BF16": 2}
ROLES = [role.rpartition(" ")[2] for role in endings()]
ENDINGS = [*ROLES, "lora_A", "lora_B", "lora_E", "lora_mid", "bias", "absmax", "SCB", "experts"]
ENDINGS += ["weight_scale", "lm_head", "embed_tokens", "base_layer", "lora_magnitude_vector"]


def _job(folder):
    base = plain.save_model(folder / "base", plain.base_tensors())
    return base, plain.save_peft(folder / "adapter", plain.factors(plain.projections()))


def _use_adapter(chance, base, adapter, folder, **options):
    to = chance.choice(["peft", "kohya", "comfy", "diffusers", "mlx"])
    return chance.choice(
        [
            lambda: lorafold.merge(base, adapter, **options),
            lambda: lorafold.inspect(adapter, base=base, spectrum=True, **options),
            lambda: lorafold.resize(adapter, folder / "out", rank=2, force=True, **options),
            lambda: lorafold.convert(adapter, to=to, **options),
            lambda: lorafold.combine([adapter, adapter], base=base, rank=2, **options),
        ]
    )()


def _use_base(chance, base, adapter, folder, **options):
    out = folder / chance.choice(["out", "out.pth", "out.safetensors"])
    return chance.choice(
        [
            lambda: lorafold.merge(base, adapter, out, force=True, **options),
            lambda: lorafold.merge(base, adapter, dtype="bfloat16", **options),
            lambda: lorafold.inspect(base),
            lambda: lorafold.verify(base, base, adapter, **options),
        ]
    )()


def _retiled(header):
    """With offsets and data that fit the damaged shapes, so that the file is read further."""
    end = 0
    for entry in header.values():
        match entry:
            case {"dtype": str(code), "shape": [*shape]} if all(type(n) is int for n in shape):
                size_bytes = min(abs(math.prod(shape[:20])) * WIDTHS.get(code, 1), 2**16)
                entry["data_offsets"], end = [end, end + size_bytes], end + size_bytes
    return b"\x3c" * end


def headers(folder):
    base, peft = _job(folder)
    kohya = {"lora_unet_layers_0_proj.alpha": torch.tensor(2.0)}
    for name, (up, down) in plain.factors(["lora_unet_layers_0_proj"]).items():
        kohya |= {f"{name}.lora_up.weight": up, f"{name}.lora_down.weight": down}
    for role, shape in {"w1": (3, 2), "w2_a": (4, 2), "w2_b": (2, 5)}.items():
        kohya[f"lora_unet_layers_1_proj.lokr_{role}"] = plain.noise(*shape)
    others = [plain.save_model(folder / "kohya", kohya) / "model.safetensors"]
    others += [plain.save_model(folder / "xl", single_files.adapter("xlabs")) / "model.safetensors"]
    paths = [base / "model.safetensors", peft / "adapter_model.safetensors", *others]
    files = {path: path.read_bytes() for path in paths}
    notes = {"lora_adapter_metadata": '{"r": 3}', "ss_network_args": '{"algo": "lokr"}'}

    def trial(chance):
        path = chance.choice(paths)
        end = 8 + int.from_bytes(files[path][:8], "little")
        header, data = json.loads(files[path][8:end]), files[path][end:]
        header |= {"__metadata__": notes} if chance.random() < 0.2 else {}
        header = mutate.of_tree(chance, header, ENDINGS if chance.random() < 0.3 else ())
        data = _retiled(header) if chance.random() < 0.8 else data
        text = json.dumps(header).encode()
        damaged = len(text).to_bytes(8, "little") + text + data
        is_raw = chance.random() < 0.15
        path.write_bytes(mutate.of_bytes(chance, files[path], end) if is_raw else damaged)
        try:
            if path.parent == base:
                return _use_base(chance, base, peft, folder)
            return _use_adapter(chance, base, path, folder)
        finally:
            path.write_bytes(files[path])

    return trial


def gguf(folder):
    def describe(writer):
        writer.add_head_count(4)
        writer.add_head_count_kv(2)
        writer.add_token_list(["a", "b"])
        writer.add_uint32("general.alignment", 32)
        writer.add_array("comfy.gguf.orig_shape.token_embd.weight", [5, 32])

    weights = {"token_embd.weight": plain.noise(5, 32), "blk.0.attn_k.weight": plain.noise(16, 32)}
    base = quantised.write(folder / "base.gguf", weights, "llama", quantised.Type.Q8_0, describe)
    pairs = plain.factors(["model.layers.0.self_attn.k_proj"], (16, 32))
    adapter = folder / "adapter.gguf"
    lorafold.convert(plain.save_peft(folder / "peft", pairs), adapter, to="gguf", base=base)
    files = {path: path.read_bytes() for path in (base, adapter)}

    def trial(chance):
        path = chance.choice([base, adapter])
        path.write_bytes(mutate.of_bytes(chance, files[path], 450))
        try:
            if chance.random() < 0.5:
                return lorafold.merge(base, adapter, folder / "out.gguf", force=True)
            if path == base:
                return _use_base(chance, base, folder / "peft", folder)
            return _use_adapter(chance, base, adapter, folder)
        finally:
            path.write_bytes(files[path])

    return trial


def indexes(folder):
    base, adapter = _job(folder)
    lorafold.merge(base, adapter, sharded := folder / "sharded", max_shard_size=1500)
    path = sharded / "model.safetensors.index.json"
    index = json.loads(text := path.read_text())
    index["metadata"]["total_parameters"] = 467

    def trial(chance):
        damaged = json.dumps(mutate.of_tree(chance, index))
        damaged = mutate.of_text(chance, text) if chance.random() < 0.2 else damaged
        path.write_bytes(damaged.encode(errors="surrogatepass"))
        return _use_base(chance, sharded, adapter, folder)

    return trial


def archives(folder):
    tensors, pairs = native.rwkv(1)
    flat = plain.noise(30)
    tensors |= {"low": flat[:10], "high": flat[5:].view(5, 5).T, "one": flat[:1].expand(3, 2)}
    tensors["narrow"] = flat.to(torch.float8_e4m3fn).view(torch.uint16)
    content = {"state_dict": OrderedDict(tensors), "meta": {"a": [1, (2,), {3}]}, "x": range(3)}
    base, adapter = folder / "base.pth", native.with_loralib_keys(pairs)
    saves = [io.BytesIO(), io.BytesIO()]
    torch.save(content, saves[0])
    torch.save(content, saves[1], _use_new_zipfile_serialization=False)
    archive = zipfile.ZipFile(saves[0])
    members = {name: archive.read(name) for name in archive.namelist()}

    def trial(chance):
        if chance.random() < 0.3:
            base.write_bytes(mutate.of_bytes(chance, chance.choice(saves).getvalue()))
        else:
            with zipfile.ZipFile(base, "w") as damaged:
                for name, data in members.items():
                    damage = chance.choice([mutate.of_pickle, mutate.of_pickle, mutate.of_bytes])
                    damaged.writestr(name, damage(chance, data) if "data.pkl" in name else data)
        return _use_base(chance, base, adapter, folder, alpha=4)

    return trial


_PYTHON = "dict _base_ _delete_ model backbone module targets alpha rank type img_size stride "
_PYTHON += "patch_cfg init_cfg with_cls_token interpolate_mode prefix None True 0.5 1e999 int "
_PYTHON += "float x update f'{x}' b'a' ** * + - // [ ] { } , = : ... 1j '.*' 'parent.py' 'c.py'"
_STATEMENTS = ["\nx = [x, x]\n", "\nx = dict(a=x, b=x)\n", "\nmodel.update(backbone=x)\n"]
_STATEMENTS += ["\nmodel.backbone.module = model\n", "\nx, y = model\n", "\n_base_ = x\n"]
_STATEMENTS += ["\nwith read_base():\n    from .parent import *\n", "\nmodel[x] = x * 999\n"]


def mmpretrain_configs(folder):
    native.mmpretrain(folder)
    (folder / "parent.py").write_text(native.MMPRETRAIN_CONFIG)
    child = "_base_ = ['parent.py']\nx = 2\n_base_.model.backbone.alpha = {{x}} * 3\n"
    child += "model = dict(backbone=dict(module=dict(img_size=(8, 6), patch_cfg=dict(stride=x))))\n"
    texts, path = ["x = 3\n" + native.MMPRETRAIN_CONFIG, child], folder / "c.py"

    def trial(chance):
        text = mutate.of_text(chance, chance.choice(texts), _PYTHON.split())
        if chance.random() < 0.4:
            lines = [line for _ in range(3) for line in [chance.choice(_STATEMENTS)] * 30]
            text = chance.choice(texts) + "".join(
                lines[chance.randrange(90) :: chance.randint(1, 40)]
            )
        path.write_bytes(text.encode(errors="surrogatepass"))
        return _use_adapter(chance, folder / "vit.pth", folder / "epoch.pth", folder, config=path)

    return trial


_PEFT_KEYS = """use_dora use_rslora target_modules target_parameters modules_to_save init_r
    task_type init_lora_weights peft_version auto_mapping revision fan_in_fan_out rank_pattern
    trainable_token_indices ensure_weight_tying base_model_name_or_path alpha_pattern"""
_MODEL_KEYS = """architectures text_config quantization_config tie_word_embeddings vocab_size dtype
    id2label _name_or_path _class_name head_dim num_key_value_heads rms_norm_eps rope_scaling"""


def json_configs(folder):
    sizes = {"hidden_size": 10, "intermediate_size": 12, "num_attention_heads": 2}
    tensors = {"model.embed_tokens.weight": plain.noise(7, 10)}
    tensors |= {"model.norm.weight": plain.noise(10), "lm_head.weight": plain.noise(7, 10)}
    tensors["model.layers.0.mlp.up_proj.weight"] = plain.noise(12, 10)
    base = plain.save_model(
        folder / "base", tensors, model_type="llama", num_hidden_layers=1, **sizes
    )
    pairs = plain.factors(["model.layers.0.mlp.up_proj"])
    extra = {"score.weight": plain.noise(3, 10), "lm_head.weight": plain.noise(7, 10, seed=1)}
    adapter = plain.save_peft(folder / "adapter", pairs, extra, alpha_pattern={"up.*": 4})
    keys = {base / "config.json": _MODEL_KEYS, adapter / "adapter_config.json": _PEFT_KEYS}
    configs = {path: json.loads(path.read_text()) for path in keys}

    def trial(chance):
        path = chance.choice(list(keys))
        path.write_text(json.dumps(mutate.of_tree(chance, configs[path], keys[path].split())))
        try:
            if path.parent == base and chance.random() < 0.3:
                return lorafold.shrink(base, hidden=8, mlp=6)
            use = _use_base if path.parent == base else _use_adapter
            return use(chance, base, adapter, folder)
        finally:
            path.write_text(json.dumps(configs[path]))

    return trial


def yaml_configs(folder):
    name = "transformer.h.0.attn.attn"
    base = {f"{name}.weight": plain.noise(16, 8)}
    factors, _ = native.fused(name, (8, 4, 4), (True, False, True), 8)
    adapter = native.saved(folder / "run/lit_model.pth.lora", factors).parent
    configs = {
        adapter / "model_config.yaml": {"n_head": 4, "n_query_groups": 2, "n_embd": 8},
        adapter / "hyperparameters.yaml": {"lora_r": 2, "lora_alpha": 3, "checkpoint_dir": "a"},
    }
    words = "&a *a <<: !!int !!set !!binary !!timestamp ? - [ ] { } : head_size lora_key".split()

    def trial(chance):
        damaged = chance.choice(list(configs))
        for path, config in configs.items():
            text = yaml.safe_dump(config)
            if path == damaged:
                tree = mutate.of_tree(chance, config, words[-2:])
                dumped = json.dumps(tree)  # also YAML, and far quicker to write when it is long
                dumped = yaml.safe_dump(tree) if len(dumped) < 10**5 else dumped
                text = chance.choice([dumped, mutate.of_text(chance, text, words)])
            path.write_bytes(text.encode(errors="surrogatepass"))
        return _use_adapter(chance, base, adapter, folder)

    return trial


def curves(folder):
    """And the other values that options take as text."""
    base, adapter = _job(folder)
    shapes = ["0.8", "1..0.5", "0:1,0.5:2,1:0", "-1e3..+.5"]
    merging = {"strength": shapes, "alpha": shapes, "block_weights": ["1,0,0.5", "[1, 1, 2]"]}
    merging |= {"fused_parts": ["1,0,1"], "only": [r"layers\.[01]{1,2}|(?=p)"], "device": ["cpu"]}
    resizing = {"max_size": ["1.5kB", "2KiB"], "rule": ["sv_fro=0.9", "sv_ratio=10"]}
    words = "nan inf 1e-320 1e29 -0 : , .. _ e ٣ ² cuda".split()

    def trial(chance):
        name = chance.choice([*merging, *resizing, "strength", "alpha", "own"])
        text = mutate.of_text(chance, chance.choice((merging | resizing).get(name, shapes)), words)
        if name in resizing:
            return lorafold.resize(adapter, **{name: text})
        if name == "own":
            return lorafold.merge(base, f"{adapter}:{text}")
        return lorafold.merge(base, adapter, **{name: text})

    return trial


def references(folder):
    """Against a Hub that knows no repository, or lists names that must not leave their folder."""
    base, _ = _job(folder)
    texts = ["org/name", "org/name/path/a.safetensors", "hf://org/name@refs/pr/1/path", "gpt2"]
    texts += ["hf://org/name@a%2Fb", "~nobody/a:0.5", "C:\\a\\b.pth:1", "base/model.safetensors"]
    words = "hf:// @ % %00 ~ : refs pr path .gguf".split()
    names = ["path/a.safetensors", "../model.safetensors", "/model.safetensors", "config.json"]
    listing = mock.Mock(id="org/name", siblings=[mock.Mock(rfilename=name) for name in names])

    def trial(chance):
        text, is_known = mutate.of_text(chance, chance.choice(texts), words), chance.random() < 0.5
        text = "a" + text if text.startswith(("/", ".", "~/")) or text == "~" else text
        with mock.patch.multiple(
            "lorafold.deferred.huggingface_hub",
            model_info=lambda *_, **__: listing if is_known else _unreachable(),
            hf_hub_download=lambda *_, **__: base / "model.safetensors",
            HfFileSystem=_unreachable,
        ):
            return lorafold.inspect(text) if chance.random() < 0.5 else lorafold.merge(text, text)

    return trial


def _unreachable():
    raise ConnectionError("no connection")


TARGETS = {
    target.__name__: target
    for target in (
        headers,
        gguf,
        indexes,
        archives,
        mmpretrain_configs,
        json_configs,
        yaml_configs,
        curves,
        references,
    )
}
