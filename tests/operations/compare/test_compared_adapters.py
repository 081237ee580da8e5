"""Adapters compare as their whole updates do, in any dialect, rank and layout."""

import json
import re
from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lorafold
from lorafold.methods.updates import LowRankUpdate
from tests.dialects import test_torchtune
from tests.operations.merge import test_golden
from tests.support import models, pipelines, plain, single_files, trainers
from tests.support.comparisons import assert_figures, differences, updates_of

EITHER = pytest.mark.parametrize("has_base", [False, True])


def saved(folder, modules, rank=3, seed=0, **options):
    pairs = plain.factors(modules, rank=rank, seed=seed)
    return plain.save_peft(folder, pairs, **options), updates_of(pairs, plain.ALPHA / rank)


@EITHER
def test_ranks_strengths_and_targets_may_differ(has_base, tmp_path):
    names = [f"layers.{block}.{role}" for block in (0, 2, 10) for role in ("q", "v")]
    base = {f"{name}.weight": plain.noise(12, 10) for name in names}
    a, first = saved(tmp_path / "a", names[:5])
    b, second = saved(tmp_path / "b", names[2:], rank=5, seed=1)
    report = lorafold.compare([a, (b, -0.5), f"{a}:2"], base=base if has_base else None)
    scaled = [
        {n: s * u for n, u in own.items()} for own, s in ((first, 1), (second, -0.5), (first, 2))
    ]
    assert_figures(report.overall, scaled)
    assert_figures(report.shared, scaled, lambda name: name in names[2:5])
    assert [block.name for block in report.blocks] == ["layers.0", "layers.2", "layers.10"]
    assert [role.name for role in report.roles] == ["q", "v"]
    for group in (*report.blocks, *report.roles):
        assert_figures(group, scaled, lambda n, g=group: g.name in (n[:-2], n[-1]))
    assert report.inputs[0].lacks == ("layers.10.v.weight",)
    assert [(own.rank, own.weights) for own in report.inputs] == [(3, 5), (5, 4), (3, 5)]


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(st.sampled_from([1, 3, 150]), st.floats(-2, 2).map(lambda s: round(s, 1))),
        min_size=2,
        max_size=5,
    )
)
def test_any_ranks_and_strengths_give_the_figures_of_the_whole_updates(drawn):
    inputs, updates = [], []
    for seed, (rank, strength) in enumerate(drawn):
        tensors = single_files.adapter(rank=rank, alpha=2.5, seed=10 * seed)
        inputs.append((tensors, strength))
        updates.append({n: strength * u for n, u in single_files.updates(tensors).items()})
    assert_figures(lorafold.compare(inputs).overall, updates)


@EITHER
def test_an_adapter_has_its_own_curve_and_alpha(has_base, job):
    base = job.base if has_base else None
    report = lorafold.compare([job.adapter, f"{job.adapter}:1..0:alpha=6"], base=base)
    second = {n: u * (1 - int(n[7]) / 2) for n, u in updates_of(job.pairs, 2).items()}
    assert_figures(report.overall, [updates_of(job.pairs, 5 / 3), second])
    assert report.inputs[1].name == f"{job.adapter}:1..0:alpha=6"


@EITHER
def test_low_rank_updates_are_never_formed(has_base, job, monkeypatch):
    monkeypatch.setattr(LowRankUpdate, "load", None)
    report = lorafold.compare([job.adapter, (job.adapter, 2)], base=job.base if has_base else None)
    assert report.overall.distance[0][1] == pytest.approx(1)


def test_a_tiny_distance_is_not_lost_to_cancellation(job):
    report = lorafold.compare([job.adapter, (job.adapter, 1 + 1e-10), job.adapter])
    assert report.overall.distance[0] == (0, pytest.approx(1e-10, rel=1e-3), 0)


@pytest.mark.slow_except("kohya-flux-transformer.-False")
@EITHER
@pytest.mark.parametrize(
    ("family", "prefix"), [("flux", "transformer."), ("sd3", "transformer."), ("unet", "unet.")]
)
@pytest.mark.parametrize("dialect", ["kohya", "comfy"])
def test_diffusion_layouts_meet(family, prefix, dialect, has_base):
    model = pipelines.build(family)
    state = model.state_dict()
    a, first = pipelines.adapter(model, prefix, chosen=lambda name: "attn" in name)
    b, second = pipelines.adapter(model, prefix, (4,), lambda n: re.search("to_[qv]|ff", n), 1)
    other = lorafold.convert(b, to=dialect, base=state).tensors
    report = lorafold.compare([a, other], base=state if has_base else None)
    assert_figures(report.overall, [first, second], tolerance=1e-5)


@EITHER
@pytest.mark.parametrize("order", [1, -1])
def test_a_fused_projection_meets_its_parts(has_base, order, tmp_path):
    model = trainers.save_base(tmp_path / "base", "phi3")
    fused, split = trainers.Trainer(model), trainers.Trainer(model)
    name = "model.layers.1.self_attn"
    fused.adapt(f"{name}.qkv_proj", fused.model.get_submodule(name).qkv_proj.weight)
    weight = split.model.get_submodule(name).qkv_proj.weight
    split.adapt(f"{name}.q_proj", weight[:16])
    split.adapt(f"{name}.v_proj", weight[24:])
    both = [fused, split][::order]
    inputs = [own.save(tmp_path / str(index)) for index, own in enumerate(both)]
    report = lorafold.compare(inputs, base=tmp_path / "base" if has_base else None)
    expected = [differences(own.model.state_dict(), model.state_dict()) for own in both]
    assert_figures(report.overall, expected, tolerance=1e-5)


def trained(base, folder, seed, targets, **settings):
    """An adapter, and the change that PEFT's own merge makes."""
    model = models.load(base, "CausalLM")
    before = deepcopy(model.state_dict())
    wrapped = models.attach(model, models.lora(targets, **settings), seed)
    wrapped.save_pretrained(folder)
    return folder, differences(wrapped.merge_and_unload().state_dict(), before)


@pytest.mark.slow_except("gguf")
@pytest.mark.parametrize("dialect", ["gguf", "mlx", "kohya"])
def test_language_dialects_meet(dialect, tmp_path):
    base = models.save_base(tmp_path / "base", "llama")
    a, first = trained(base, tmp_path / "a", 1, ["q_proj", "k_proj"])
    b, second = trained(base, tmp_path / "b", 2, ["k_proj", "up_proj"], use_rslora=True)
    out = tmp_path / ("c.gguf" if dialect == "gguf" else "c")
    lorafold.convert(b, out, to=dialect, base=base)
    for given_base in (None, base):
        report = lorafold.compare([a, out], base=given_base)
        assert_figures(report.overall, [first, second], tolerance=1e-5)


@pytest.mark.one_case_in(3)
@EITHER
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "targets"), [("gpt2", ["c_attn", "c_proj"]), ("llama", ["embed_tokens", "o_proj"])]
)
def test_transposed_weights_meet(family, targets, has_base, tmp_path):
    base = models.save_base(tmp_path / "base", family)
    inputs, expected = zip(
        *(trained(base, tmp_path / str(n), n, targets) for n in (1, 2)), strict=True
    )
    report = lorafold.compare(list(inputs), base=base if has_base else None)
    assert_figures(report.overall, expected, tolerance=1e-5)


def test_dora_is_measured_on_the_base_that_it_names_or_else_refused(tmp_path):
    base = models.save_base(tmp_path / "base", "llama")
    a, first = trained(base, tmp_path / "a", 1, ["q_proj", "up_proj"], use_dora=True)
    b, second = trained(base, tmp_path / "b", 1, ["q_proj"])
    report = lorafold.compare([(a, 0.5), b])
    assert report.base == str(base)
    assert_figures(report.overall, [{n: u / 2 for n, u in first.items()}, second], tolerance=1e-5)
    for name in ("/no/such/base", None):
        for folder in (a, b):
            models.edit_adapter_config(folder, base_model_name_or_path=name)
        with pytest.raises(lorafold.LorafoldError, match=r"dora depends on the base.*--base"):
            lorafold.compare([a, b])


def test_lokr_and_loha_need_no_base():
    stem, noise = "lora_unet_blocks_0_attn_q", plain.noise
    w1, w2 = noise(4, 2), noise(6, 7, seed=1)
    parts = {
        f"w{n}_{s}": noise(*shape, seed=n + len(shape) * ord(s))
        for n in (1, 2)
        for s, shape in (("a", (24, 3)), ("b", (3, 14)))
    }
    lokr = {f"{stem}.lokr_w1": w1, f"{stem}.lokr_w2": w2}
    loha = {f"{stem}.hada_{k}": t for k, t in parts.items()} | {f"{stem}.alpha": torch.tensor(6.0)}
    lora = single_files.adapter(alpha=3.0)
    product = 2 * (parts["w1_a"] @ parts["w1_b"]) * (parts["w2_a"] @ parts["w2_b"])
    expected = [{stem: torch.kron(w1, w2)}, {stem: product}, single_files.updates(lora)]
    assert_figures(lorafold.compare([lokr, loha, lora]).overall, expected)


def test_a_saved_tensor_is_an_update_only_with_a_base(tmp_path):
    base = models.save_base(tmp_path / "base", "llama")
    a, first = trained(base, tmp_path / "a", 1, ["q_proj"], modules_to_save=["lm_head"])
    b, second = trained(base, tmp_path / "b", 2, ["q_proj"], modules_to_save=["lm_head"])
    assert_figures(lorafold.compare([a, b], base=base).overall, [first, second], tolerance=1e-5)
    report = lorafold.compare([a, b])
    assert_figures(report.overall, [first, second], lambda name: "q_proj" in name, 1e-5)
    head = models.read_tensors(base)["lm_head.weight"]
    (table,) = report.saved
    assert_figures(table, [{"": head + own["lm_head.weight"]} for own in (first, second)])
    assert "1 saved tensor" in report.warnings[0]


@EITHER
def test_new_heads_stay_out_of_the_updates(has_base, tmp_path):
    base = models.save_base(tmp_path / "base", "llama")
    config = models.lora(["q_proj"], task_type="SEQ_CLS")
    inputs = [
        models.train(
            base,
            tmp_path / str(n),
            deepcopy(config),
            "SequenceClassification",
            seed=n,
            num_labels=labels,
        ).path
        for n, labels in enumerate((2, 2, 5))
    ]
    report = lorafold.compare(inputs, base=base if has_base else None)
    assert_figures(report.overall, [models.deltas(path) for path in inputs])
    two, five = report.saved
    assert (two.name, five.name) == ("score.weight (2x16)", "score.weight (5x16)")
    assert two.cosine[0][1] and two.distance[0][2] is None and five.norms[:2] == (None, None)


def test_torchtunes_order_of_rows_is_undone(tmp_path):
    base, folder, model = test_torchtune.train(tmp_path, "llama")
    other, second = trained(base, tmp_path / "b", 2, ["q_proj", "k_proj"])
    first = differences(model.state_dict(), models.read_tensors(base))
    assert_figures(lorafold.compare([folder, other]).overall, [first, second], tolerance=1e-5)


@EITHER
def test_experts_meet(has_base, tmp_path):
    base, stacks = models.save_base(tmp_path / "base", "gpt_oss"), ["mlp.experts.gate_up_proj"]
    pairs = [
        trained(base, tmp_path / str(n), n, ["q_proj"], target_parameters=stacks) for n in (1, 2)
    ]
    report = lorafold.compare([folder for folder, _ in pairs], base=base if has_base else None)
    assert_figures(report.overall, [updates for _, updates in pairs], tolerance=1e-5)


@pytest.mark.one_case_in(10)
@pytest.mark.reference
@pytest.mark.parametrize("name", [*test_golden.CASES, *test_golden.DIFFUSION_CASES])
def test_an_adapter_has_the_update_that_its_trainer_merged(name, shared, cli, monkeypatch):
    monkeypatch.chdir(folder := shared / "golden" / name)
    case = json.loads((folder / "case.json").read_text())["merge"]
    base, adapter, *options = case["args"]
    done = cli("compare", adapter, case["expected"], "--base", base, *options, "--json")
    assert json.loads(done.out)["overall"]["distance"][0][1] < 0.005  # some are in bfloat16


@pytest.mark.slow
@pytest.mark.reference
def test_a_diffusion_model_has_the_same_blocks_with_and_without_its_base(shared):
    folder = shared / "golden/sdxl-sgm-kohya-locon"
    inputs = [folder / "adapter.safetensors"] * 2
    found, expected = (
        {block.name: block.norms[0] for block in lorafold.compare(inputs, base=base).blocks}
        for base in (None, folder / "base.safetensors")
    )
    assert found == pytest.approx(expected) and "input_blocks.4" in found


def test_only_and_skip_choose_modules(job):
    report = lorafold.compare([job.adapter, (job.adapter, 2)], skip=[r"\.1\.", "absent"])
    assert [block.name for block in report.blocks] == ["layers.0", "layers.2"]
    assert report.skipped == ("layers.1.proj",)
    assert report.warnings == (
        "--skip absent matches no module, and so has no effect; `lorafold inspect --json` lists "
        "the modules' names",
    )


def test_adapters_for_other_models_are_refused_or_flagged(job, tmp_path):
    wide = plain.save_peft(tmp_path / "wide", plain.factors(plain.projections(), (12, 11)))
    with pytest.raises(lorafold.LorafoldError, match=r"another model|one model"):
        lorafold.compare([job.adapter, wide])
    other, _ = saved(tmp_path / "other", ["transformer.h.0.proj"])
    with pytest.raises(lorafold.LorafoldError, match="different models"):
        lorafold.compare([job.adapter, other])
    apart, _ = saved(tmp_path / "apart", ["layers.0.gate"])
    assert "no weight is changed by all" in lorafold.compare([job.adapter, apart]).warnings[0]


def test_a_factor_that_is_not_finite_is_named(job, tmp_path):
    pairs = deepcopy(job.pairs)
    pairs["layers.1.proj"][0][0, 0] = torch.nan
    with pytest.raises(lorafold.LorafoldError, match=r"broken.*layers\.1\.proj\.lora_B"):
        lorafold.compare([job.adapter, plain.save_peft(tmp_path / "broken", pairs)])


@pytest.mark.reference
def test_a_real_adapter_is_as_far_from_its_smaller_copy_as_resize_says(shared, tmp_path):
    adapter = shared / "real/smollm2-tutor"
    resized = lorafold.resize(adapter, tmp_path / "small", rank=2)
    report = lorafold.compare([adapter, resized.output])
    assert report.overall.distance[0][1] == pytest.approx(resized.error, rel=1e-4)
