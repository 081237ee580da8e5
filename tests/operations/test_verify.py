"""Faithful merges by any tool, and each kind of damage."""

import peft
import pytest
import torch
import transformers

import lorafold
from tests.support import models, plain

NAMES = [f"layers.{n}.proj" for n in range(3)]


@pytest.mark.one_case_in(4)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "targets", "options"),
    [("llama", ["q_proj", "up_proj"], {"use_dora": True}), ("gpt2", ["c_attn"], {"bias": "all"})],
)
def test_the_output_of_peft_is_faithful(family, targets, options, dtype, tmp_path, cli):
    base = models.save_base(tmp_path / "base", family)
    adapter = models.train(base, tmp_path / "adapter", models.lora(targets, **options)).path
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(
        tmp_path / "m"
    )
    done = cli("verify", tmp_path / "m", base, adapter)
    assert done.status == 0, done.out
    assert cli("verify", base, base, adapter).status == 1


@pytest.fixture(
    params=[("float32", 1), ("bfloat16", 1), ("bfloat16", 2e-3), ("float16", 0.1)], ids=str
)
def case(request, tmp_path):
    """With the smallest update, rounding to nearest leaves most weights where they were."""
    dtype, size = getattr(torch, request.param[0]), request.param[1]
    base = plain.base_tensors(dtype=dtype, shape=(90, 70))
    pairs = plain.factors(NAMES, (90, 70))
    return base, (plain.save_peft(tmp_path / "a", pairs), size / 5)


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_either_rounding_is_faithful(case, rounding):
    base, adapter = case
    report = lorafold.verify(
        lorafold.merge(base, adapter, rounding=rounding).tensors, base, adapter
    )
    assert report.faithful
    assert report.applied == pytest.approx(1, abs=0.1)


def test_each_damage_has_its_verdict(case):
    base, adapter = case
    good = lorafold.merge(base, adapter).tensors
    other = next(name for name in base if "proj.weight" not in name)
    spiked = good[f"{NAMES[1]}.weight"].clone()
    spiked[3, 4] += 1
    damages = {
        "not merged": base,
        "merged twice": lorafold.merge(good, adapter).tensors,
        "another scale": lorafold.merge(base, adapter, strength=0.6).tensors,
        "partly merged": lorafold.merge(base, adapter, skip=r"\.1\.").tensors,
        "other tensors changed": good | {other: good[other] * 1.02},
        "altered": good | {f"{NAMES[1]}.weight": spiked},
    }
    reports = {
        verdict: lorafold.verify(merged, base, adapter) for verdict, merged in damages.items()
    }
    assert [report.verdict for report in reports.values()] == list(damages)
    assert not any(report.faithful for report in reports.values())
    assert reports["other tensors changed"].changed == (other,)
    assert [m.status for m in reports["partly merged"].modules] == [
        "merged",
        "not merged",
        "merged",
    ]
    del good[other]
    assert lorafold.verify(good, base, adapter).missing == (other,)


def test_the_strengths_of_overlapping_adapters_are_told_apart(job, tmp_path):
    second = plain.save_peft(tmp_path / "second", plain.factors(job.pairs, seed=7))
    merged = lorafold.merge(
        job.tensors, [(job.adapter, 0.5), (second, -0.3)], strength="1..2"
    ).tensors
    report = lorafold.verify(merged, job.tensors, [job.adapter, second])
    expected = [0.5, 0.75, 1, -0.3, -0.45, -0.6]
    assert [module.strength for module in report.modules] == pytest.approx(expected, abs=1e-4)


def test_a_merge_that_spilled_into_a_tied_head_is_not_faithful(tmp_path):
    base = models.save_base(tmp_path / "base", "llama", tie_word_embeddings=True)
    adapter = models.train(
        base,
        tmp_path / "adapter",
        models.lora(["embed_tokens"]),
        save={"save_embedding_layers": False},
    ).path
    lorafold.merge(base, adapter, merged := tmp_path / "merged")
    assert lorafold.verify(merged, base, adapter).faithful
    models.edit_config(merged, tie_word_embeddings=True)
    models.write_tensors(
        merged, {n: t for n, t in models.read_tensors(merged).items() if "lm_head" not in n}
    )
    assert lorafold.verify(merged, base, adapter).changed == ("lm_head.weight",)


def test_a_merge_that_was_widened_afterwards_is_faithful(case):
    base, adapter = case
    merged = {name: t.float() for name, t in lorafold.merge(base, adapter).tensors.items()}
    assert lorafold.verify(merged, base, adapter).faithful
    assert not lorafold.verify(
        {name: t.float() for name, t in base.items()}, base, adapter
    ).faithful


def test_two_checkpoints_of_one_run_are_judged_together(tmp_path):
    base, pairs = (
        plain.base_tensors(dtype=torch.bfloat16, shape=(90, 70)),
        plain.factors(NAMES, (90, 70)),
    )
    later = {
        name: tuple(t + plain.noise(*t.shape) / 500 for t in pair) for name, pair in pairs.items()
    }
    adapters = [(plain.save_peft(tmp_path / str(i), p), 0.1) for i, p in enumerate((pairs, later))]
    halfway = lorafold.merge(base, adapters[0]).tensors
    assert lorafold.verify(lorafold.merge(halfway, adapters[1]).tensors, base, adapters).faithful
    assert not lorafold.verify(halfway, base, adapters).faithful


def test_a_faithful_merge_that_rounding_thinned_says_so():
    base, up, down = (
        {"p.weight": plain.noise(90, 80).bfloat16()},
        plain.noise(90, 2),
        plain.noise(2, 80),
    )
    adapter = {"p.lora_up.weight": up / 2000, "p.lora_down.weight": down}
    merged = lorafold.merge(base, adapter)
    report = lorafold.verify(merged.tensors, base, adapter)
    assert report and report.kept == pytest.approx(merged.rounding.kept, rel=1e-3)
    assert "survived the rounding" in report.warnings[0] and not lorafold.verify(
        base, base, adapter
    )


@pytest.mark.parametrize(
    ("strength", "words"),
    [
        (0, "none of the update"),
        (0.5, "0.5 times the update"),
        (1, "the update once"),
        (2, "the update twice"),
    ],
)
def test_the_report_says_how_often_the_update_was_applied(job, cli, strength, words):
    lorafold.merge(job.base, (job.adapter, strength), job.out)
    assert f"  {words}\n" in cli("verify", job.out, job.base, job.adapter).out
