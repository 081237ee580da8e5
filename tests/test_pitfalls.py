"""The 25 ways in which tools of this kind are known to give wrong weights, each in small."""

import errno
import json
import subprocess
import sys
import types

import pytest
import torch
from safetensors.torch import load_file, save_file

import lorafold
from lorafold import LorafoldError
from lorafold.execution import sinks
from tests.support import manifests, models, native, plain, quantised, single_files, widths
from tests.support.plain import assert_same, noise

UP, DOWN = noise(6, 2, seed=1), noise(2, 6, seed=2)
UPDATE, WEIGHT = UP.double() @ DOWN.double(), noise(6, 6, seed=3)


def pair(stem, up=UP, down=DOWN, **more):
    roles = {"lora_up.weight": up, "lora_down.weight": down, **more}
    return {f"{stem}.{role}": tensor for role, tensor in roles.items()}


def merged(base, adapter, **options):
    return lorafold.merge(base, adapter, **options).tensors


_CAPPED = """
import resource, sys, lorafold
base, adapter, out = sys.argv[1:]
lorafold.merge(base, adapter, out, only="layers.0.proj", workers=1)  # loads every library
(used,) = (1024 * int(line.split()[1]) for line in open("/proc/self/status") if "VmData" in line)
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**27,) * 2)
lorafold.merge(base, adapter, out, force=True, workers=1)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_stays_below_a_quarter_of_the_model(tmp_path):
    shape, names = (2048, 2048), plain.projections(64)
    base = manifests.hollow(tmp_path / "a.safetensors", {f"{n}.weight": shape for n in names})
    pairs, out = plain.factors(names, shape), tmp_path / "out.safetensors"
    adapter = plain.save_peft(tmp_path / "adapter", pairs)
    assert base.stat().st_size > 4 * 2**27
    subprocess.run([sys.executable, "-c", _CAPPED, base, adapter, out], check=True)
    last = load_file(out)["layers.63.proj.weight"].clone()
    out.unlink()
    assert_same({"w": last}, {"w": 5 / 3 * torch.matmul(*pairs["layers.63.proj"])}, 2e-3)


def test_other_names_are_mapped_and_no_match_is_an_error():
    base = {"double_blocks.0.img_attn.qkv.weight": noise(18, 6)}
    (weight,) = merged(base, pair("transformer.transformer_blocks.0.attn.to_q")).values()
    assert_same({"w": weight}, {"w": noise(18, 6) + torch.cat([UPDATE, torch.zeros(12, 6)])})
    with pytest.raises(LorafoldError, match=r"nothing in .* fits"):
        merged(base, pair("transformer.transformer_blocks.1.attn.to_q"))


def test_the_scale_comes_from_a_header_or_from_rslora(tmp_path):
    base, header = {"proj.weight": noise(20, 24)}, {"unet.r": 16, "unet.lora_alpha": 64}
    wide, thin = (plain.factors(["proj"], (20, 24), rank) for rank in (16, 4))
    tensors = dict(
        zip(("unet.proj.lora_B.weight", "unet.proj.lora_A.weight"), wide["proj"], strict=True)
    )
    save_file(
        tensors, file := tmp_path / "a.safetensors", {"lora_adapter_metadata": json.dumps(header)}
    )
    folder = plain.save_peft(tmp_path / "b", thin, lora_alpha=8, use_rslora=True)
    for adapter, pairs, source in ((file, wide, "the header"), (folder, thin, "rsLoRA")):
        report = lorafold.merge(base, adapter)
        assert report.modules[0].scale == 4 and source in report.modules[0].scale_source
        assert_same(report.tensors, plain.merged(base, pairs, 4), 1e-4)


def test_an_update_that_rounding_erases_is_reported(tmp_path):
    tensors = {"proj.weight": noise(64, 64)}
    base = quantised.write(tmp_path / "a.gguf", tensors, "flux", quantised.Type.Q4_0)
    up, down = noise(64, 2) / 1000, noise(2, 64)
    report = lorafold.merge(base, pair("proj", up, down), tmp_path / "out.gguf")
    before, after = (quantised.read(path)[0]["proj.weight"] for path in (base, report.output))
    kept = float(((after - before) * (up @ down)).sum() / (up @ down).square().sum())
    assert report.rounding.kept == pytest.approx(kept, abs=1e-3) and kept < 0.2
    assert "--dtype float16" in report.warnings[-1]


def test_codes_are_decoded_and_an_unknown_packing_is_refused():
    codes, scales = (40 * WEIGHT).to(torch.float8_e4m3fn), torch.tensor([[0.1, 0.2], [0.3, 0.05]])
    base = {"proj.weight": codes, "proj.weight_scale_inv": scales}

    def decoded(tensors):
        return tensors["proj.weight"].double() * tensors["proj.weight_scale_inv"].kron(
            torch.ones(3, 3)
        )

    adapter = pair("proj", 4 * UP)
    torch.testing.assert_close(
        decoded(merged(base, adapter)), decoded(base) + 4 * UPDATE, rtol=0.07, atol=0.01
    )
    with pytest.raises(LorafoldError, match="is quantised"):
        merged({"proj.qweight": torch.ones(1, 6, dtype=torch.int32)}, adapter)


def test_a_tied_head_changes_and_its_embedding_does_not(tmp_path):
    base = models.save_base(tmp_path / "base", "llama", tie_word_embeddings=True)
    adapter = models.train(base, tmp_path / "adapter", models.lora(["lm_head"]))
    lorafold.merge(base, adapter.path, tmp_path / "out")
    table = models.assert_merged(tmp_path / "out", adapter).model.embed_tokens.weight
    assert torch.equal(table, models.read_tensors(base)["model.embed_tokens.weight"])


def test_larger_tables_bring_their_size_and_tokenizer(tmp_path):
    base, names = models.save_base(tmp_path / "base", "llama", vocab_size=8), {}
    for seed, name in enumerate(["model.embed_tokens.weight", "lm_head.weight"]):
        names[name] = noise(10, models.HIDDEN, seed=seed)
    pairs = plain.factors(["model.layers.0.self_attn.q_proj"], (16, 16))
    adapter = plain.save_peft(tmp_path / "adapter", pairs, names)
    (adapter / "tokenizer.json").write_text('{"tokens": 10}')
    lorafold.merge(base, adapter, out := tmp_path / "out")
    state = models.reload(out, "CausalLM").state_dict()
    assert_same({name: state[name] for name in names}, names)
    assert models.read_config(out, "tokenizer.json") == {"tokens": 10}


def test_each_row_of_an_interleaved_projection_reaches_its_head(tmp_path):
    name = "transformer.h.0.attn.attn"
    factors, parts = native.fused(name, (8, 8, 8), (True, False, True), 8)
    folder = native.saved(tmp_path / "run/lit_model.pth.lora", factors).parent
    (folder / "model_config.yaml").write_text("n_head: 2\nn_embd: 8")
    (folder / "hyperparameters.yaml").write_text("lora_r: 2\nlora_alpha: 6")
    by_head = torch.stack(parts).view(3, 2, 4, 8).transpose(0, 1).reshape(24, 8)
    base = {f"{name}.weight": noise(24, 8)}
    assert_same(merged(base, folder), {f"{name}.weight": noise(24, 8) + 3 * by_head})


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_merging_into_gguf_is_merging_and_then_converting(kind, tmp_path):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
    model = widths.transformer(kind, **sizes)
    base = quantised.save_model(tmp_path / "base.gguf", model, architecture=kind)
    pairs = plain.factors(["model.layers.0.self_attn.q_proj"], (8, 8))
    pairs |= plain.factors(["model.layers.0.self_attn.k_proj"], (4, 8))
    lorafold.merge(base, plain.save_peft(tmp_path / "a", pairs), out := tmp_path / "out.gguf")
    expected = quantised.in_gguf(plain.merged(model.state_dict(), pairs), model.config, kind)
    assert_same(quantised.read(out)[0], expected)


def test_a_square_weight_that_is_stored_input_first_gets_the_transpose(tmp_path):
    base = plain.save_model(tmp_path / "a", {"h.0.attn.c_proj.weight": WEIGHT}, model_type="gpt2")
    adapter = plain.save_peft(tmp_path / "b", {"h.0.attn.c_proj": (UP, DOWN)}, lora_alpha=4)
    assert_same(merged(base, adapter), {"h.0.attn.c_proj.weight": WEIGHT + 2 * UPDATE.T})


def test_separate_experts_get_their_slices_of_a_stacked_adapter(tmp_path):
    base = models.save_base(tmp_path / "base", "mixtral", num_local_experts=2)
    assert any(name.endswith("experts.1.w3.weight") for name in models.read_tensors(base))
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    adapter = models.train(base, tmp_path / "a", models.lora(["q_proj"], target_parameters=stacks))
    lorafold.merge(base, adapter.path, tmp_path / "out")
    models.assert_merged(tmp_path / "out", adapter)


@pytest.mark.parametrize(("shape", "summed"), [((1, 6), 0), ((6,), 1)])
def test_a_magnitude_has_its_own_axis(shape, summed):
    magnitudes, total = noise(*shape).abs() + 1, WEIGHT + UPDATE
    expected = total * (magnitudes.flatten() / total.norm(dim=summed)).unsqueeze(summed)
    found = merged({"proj.weight": WEIGHT}, pair("proj", dora_scale=magnitudes))
    assert_same(found, {"proj.weight": expected})


def test_loha_has_its_own_formula():
    factors = {"w1_a": UP, "w1_b": DOWN, "w2_a": UP.flip(0), "w2_b": DOWN.flip(1)}
    adapter = {f"proj.hada_{role}": t for role, t in factors.items()}
    found = merged({"proj.weight": WEIGHT}, adapter | {"proj.alpha": torch.tensor(3.0)})
    assert_same(found, {"proj.weight": WEIGHT + 1.5 * UPDATE * UPDATE.flip(0, 1)})


def test_pissa_has_its_initial_factors_taken_out(tmp_path):
    adapter = plain.save_peft(tmp_path / "a", {"proj": (UP, DOWN)}, init_lora_weights="pissa")
    rest = WEIGHT - single_files.truncated(WEIGHT, 2)
    assert_same(merged({"proj.weight": WEIGHT}, adapter), {"proj.weight": rest + 2.5 * UPDATE})
    models.edit_adapter_config(adapter, init_lora_weights="pissa_niter_4")
    with pytest.raises(LorafoldError, match="save it as plain LoRA"):
        merged({"proj.weight": WEIGHT}, adapter)


def test_differences_of_norms_and_biases_never_vanish():
    base = {"proj.weight": WEIGHT, "proj.bias": noise(6), "norm.weight": torch.ones(6)}
    adapter = pair("diffusion_model.proj", diff_b=noise(6, seed=4))
    adapter["diffusion_model.norm.diff"] = torch.full([6], 0.001)
    changes = {"proj.weight": UPDATE, "proj.bias": noise(6, seed=4), "norm.weight": 0.001}
    rewritten = [lorafold.resize(adapter, rank=2), lorafold.convert(adapter, to="kohya")]
    for tensors in (adapter, *(report.tensors for report in rewritten)):
        assert_same(merged(base, tensors), {n: base[n].double() + changes[n] for n in base})
    with pytest.raises(LorafoldError, match=r"cannot hold .*norm"):
        lorafold.convert(adapter, to="diffusers")


def test_a_nan_is_named_and_leaves_no_output(tmp_path):
    adapter, out = (
        pair("proj", UP.index_put((torch.tensor(3), torch.tensor(1)), torch.tensor(torch.nan))),
        tmp_path / "out",
    )
    for command in (
        lambda: lorafold.merge({"proj.weight": WEIGHT}, adapter, out),
        lambda: lorafold.resize(adapter, out, rank=1),
        lambda: lorafold.convert(adapter, out, to="kohya"),
        lambda: lorafold.combine([adapter, pair("proj")], out),
    ):
        with pytest.raises(LorafoldError, match=r"proj\.lora_up\.weight holds NaN"):
            command()
    assert not list(tmp_path.iterdir())


def test_a_combination_has_no_cross_terms():
    parts = [pair("lora_unet_blocks_0_attn_q", UP[:, [n]], DOWN[[n]]) for n in (0, 1)]
    weighted, exact = list(zip(parts, (1, -1), strict=True)), (UP * torch.tensor([1, -1])) @ DOWN
    (update,) = single_files.updates(lorafold.combine(weighted).tensors).values()
    assert_same({"u": update}, {"u": exact})
    lost = torch.linalg.svdvals(exact)[1] / exact.norm()
    assert lorafold.combine(weighted, rank=1).error == pytest.approx(lost.item(), rel=1e-4)


def test_a_rank_stops_at_the_size_of_its_layer():
    adapter = single_files.adapter(shapes=[(4, 4)], rank=12, alpha=5.0)
    report = lorafold.resize(adapter, rank=8, rule="sv_ratio=1e9")
    assert report.modules[0].rank == 4
    assert_same(single_files.updates(report.tensors), single_files.updates(adapter))


def test_extraction_clips_nothing():
    up = UP[:, :1] * torch.tensor([1000.0, 1, 1, 1, 1, 1])[:, None]
    base, tuned = {"proj.weight": WEIGHT}, {"proj.weight": WEIGHT + up @ DOWN[:1]}
    report = lorafold.extract(base, tuned, rank=1)
    assert report.modules[0].error < 1e-6
    assert_same(merged(base, report.tensors, config=report.config), tuned, 1e-4)


def test_a_schedule_counts_the_blocks_of_the_base():
    base = {f"double_blocks.{n}.img_attn.proj.weight": WEIGHT for n in (0, 1)}
    singles = {f"single_blocks.{n}.linear2.weight": WEIGHT.clone() for n in (0, 1)}
    adapter = pair("lora_unet_single_blocks_0_linear2") | pair("lora_unet_single_blocks_1_linear2")
    found = merged(base | singles, adapter, block_weights="0,0,1,1")
    assert_same(found, base | dict.fromkeys(singles, WEIGHT + UPDATE))


def test_an_output_stands_in_for_a_file_that_bundles_a_vae(tmp_path):
    name, vae = (
        "model.diffusion_model.proj.weight",
        {"first_stage_model.proj.weight": WEIGHT.half()},
    )
    save_file({name: WEIGHT} | vae, base := tmp_path / "a.safetensors", {"author": "é"})
    lorafold.merge(base, pair("lora_unet_proj"), out := tmp_path / "out.safetensors")
    found = load_file(out)
    assert_same({name: found.pop(name)}, {name: WEIGHT + UPDATE})
    torch.testing.assert_close(found, vae, rtol=0, atol=0)
    assert lorafold.inspect(out).metadata["author"] == "é"


def test_no_command_writes_over_its_input(tmp_path):
    save_file({"proj.weight": WEIGHT}, base := tmp_path / "base.safetensors")
    save_file(pair("lora_unet_proj"), adapter := tmp_path / "adapter.safetensors")
    before = plain.listing(tmp_path)
    for command in (
        lambda: lorafold.merge(base, adapter, base, force=True),
        lambda: lorafold.resize(adapter, adapter, rank=1, force=True),
        lambda: lorafold.convert(adapter, adapter, to="comfy", force=True),
        lambda: lorafold.combine([adapter, adapter], adapter, force=True),
        lambda: lorafold.extract(base, {"proj.weight": -WEIGHT}, base, rank=1, force=True),
        lambda: lorafold.shrink(base, base, mlp=2, force=True),
    ):
        with pytest.raises(LorafoldError, match="is, or contains, the input"):
            command()
    assert plain.listing(tmp_path) == before


def test_a_disk_that_fills_in_the_second_shard_leaves_nothing(job, cli, monkeypatch, tmp_path):
    before, write = plain.listing(tmp_path), sinks.FileSink.write_whole

    def filling(sink, tensors):
        if any("00002-of" in sink.offsets[name].path.name for name in tensors):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(sink, tensors)

    monkeypatch.setattr(sinks.FileSink, "write_whole", filling)
    done = cli("merge", job.base, job.adapter, "-o", job.out, "--max-shard-size", "1500")
    assert done.status == 1 and "No space left" in done.err
    assert plain.listing(tmp_path) == before


def test_an_object_of_an_absent_class_is_named_and_never_built(job, tmp_path, monkeypatch):
    with monkeypatch.context() as installed:
        kind = type("Log", (), {"__module__": "a_trainer"})
        installed.setitem(sys.modules, "a_trainer", types.SimpleNamespace(Log=kind))
        base = native.saved(tmp_path / "a.pth", {"state_dict": job.tensors, "log": kind()})
    report = lorafold.merge(base, job.adapter, tmp_path / "out.pth")
    assert report.left_out == ("log",)
    assert_same(torch.load(report.output, weights_only=True)["state_dict"], job.expected)


def test_an_illegal_width_suggests_one_that_loads(tmp_path):
    model = widths.transformer(
        "llama", hidden_size=32, num_attention_heads=4, num_key_value_heads=2
    )
    model.save_pretrained(base := tmp_path / "base")
    with pytest.raises(LorafoldError, match="--hidden 28 or --hidden 32"):
        lorafold.shrink(base, hidden=29)
    lorafold.shrink(base, tmp_path / "out", hidden=28)
    assert widths.outputs(widths.loaded(model, tmp_path / "out")).isfinite().all()
