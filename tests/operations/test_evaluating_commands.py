"""Each command evaluates what it wrote or was given, against the right reference."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import lorafold
from lorafold.errors import InputError, OutputError, UnsupportedError, UsageError
from tests.support import answers, models, pipelines, plain, quantised, widths
from tests.support.answers import assert_evaluation, assert_figures, next_tokens, with_adapter


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("evaluated")
    base = answers.save_base(root / "base", "llama", hidden_size=32, intermediate_size=64)
    for seed, name in enumerate(["first", "second"]):
        config = models.lora(["q_proj", "v_proj", "up_proj"], task_type="CAUSAL_LM")
        models.train(base, root / name, config, seed=seed)
    lorafold.merge(base, root / "first", root / "merged")
    text, _ = answers.save_texts(root)
    paths = {name: root / name for name in ("base", "first", "second", "merged")}
    live = {"bare": models.load(base, "CausalLM"), "tuned": with_adapter(base, root / "first")}
    return SimpleNamespace(text=text, **paths, **live)


def test_verify_compares_the_stored_values_with_the_adapter_in_peft(job, tmp_path):
    lorafold.merge(job.base, job.first, tmp_path, dtype="bfloat16", force=True)
    report = lorafold.verify(tmp_path, job.first, **job.text)  # the adapter names its base
    rounded = models.load(tmp_path, "CausalLM")
    assert report.faithful and 0 < report.evaluation.results[0].kl < report.evaluation.base.kl
    assert_evaluation(report.evaluation, next_tokens, job.tuned, rounded, job.bare)


def test_verify_runs_a_checkpoint_by_its_own_config(job, tmp_path):
    other = shutil.copytree(job.merged, tmp_path / "other")
    models.edit_config(other, rms_norm_eps=0.5)
    report = lorafold.verify(other, job.base, job.first, **job.text)
    assert report.faithful and report.evaluation.results[0].kl > 1e-3
    stored = models.load(other, "CausalLM")
    assert_evaluation(report.evaluation, next_tokens, job.tuned, stored, job.bare)


def test_verify_runs_bare_weights_by_the_config_of_the_base(job):
    report = lorafold.verify(models.read_tensors(job.merged), job.base, job.first, **job.text)
    assert_evaluation(report.evaluation, next_tokens, job.tuned, job.tuned, job.bare)


def test_a_class_under_an_old_name_is_run_by_its_model_type(job, tmp_path):
    base = shutil.copytree(job.base, tmp_path / "base")
    models.edit_config(base, architectures=["LLaMAForCausalLM"])
    report = lorafold.verify(job.merged, base, job.first, **job.text)
    assert_evaluation(report.evaluation, next_tokens, job.tuned, job.tuned, job.bare)


def test_a_checkpoint_that_cannot_be_run_keeps_its_verdict(job):
    tensors = models.read_tensors(job.merged)
    del tensors["model.layers.1.mlp.down_proj.weight"]
    report = lorafold.verify(tensors, job.base, job.first, **job.text)
    assert (report.verdict, report.evaluation) == ("other tensors changed", None)
    assert "--evaluate has no figures" in report.warnings[0]


@pytest.mark.one_case_in(2)
@pytest.mark.parametrize("kind", [quantised.Type.F32, quantised.Type.Q8_0])
def test_a_gguf_file_is_evaluated_against_a_transformers_base(job, tmp_path, kind):
    merged = models.load(job.merged, "CausalLM")
    file = quantised.save_model(tmp_path / "merged.gguf", merged, kind)
    report = lorafold.verify(file, job.base, job.first, **job.text)
    for weight in (p for p in merged.parameters() if p.ndim == 2):  # Q8_0 rounds each row alone
        codes = quantised.gguf.quantize(weight.detach().numpy(), kind)
        weight.data = torch.tensor(quantised.gguf.dequantize(codes, kind))
    assert report.faithful
    assert_evaluation(report.evaluation, next_tokens, job.tuned, merged, job.bare)


def test_a_gguf_file_is_checked_as_a_copy_when_there_is_no_adapter(job, tmp_path, cli):
    file = quantised.save_model(tmp_path / "base.gguf", job.bare, quantised.Type.Q8_0)
    report = lorafold.verify(file, job.base, **job.text)
    assert report.faithful and report.evaluation.base is None
    assert 0 < report.evaluation.results[0].kl < 1e-3
    done = cli("verify", file, job.merged)
    assert done.status == 1 and "not a faithful copy" in " ".join(done.out.split())
    with pytest.raises(UsageError, match="at least one adapter"):
        lorafold.verify(job.merged, job.base)


@pytest.mark.slow_except("ties")
@pytest.mark.parametrize("method", ["sum", "ties", "dare"])
def test_combine_is_compared_with_all_its_adapters_at_their_strengths(job, tmp_path, method):
    weighted = [(job.first, 0.7), (job.second, -0.4)]
    report = lorafold.combine(weighted, tmp_path / "both", method=method, **job.text)
    both = models.load(job.base, "CausalLM")
    for adapter, strength in weighted:
        for name, delta in models.deltas(adapter).items():
            both.get_parameter(name).data += strength * delta
    result = with_adapter(job.base, tmp_path / "both")
    assert_evaluation(report.evaluation, next_tokens, both, result, job.bare)
    assert (report.evaluation.results[0].kl < 1e-9) == (method == "sum")


def test_what_is_skipped_counts_as_lost(job, tmp_path):
    report = lorafold.combine([job.first], tmp_path / "part", skip="up_proj", **job.text)
    result = with_adapter(job.base, tmp_path / "part")
    assert_evaluation(report.evaluation, next_tokens, job.tuned, result, job.bare)


@pytest.mark.slow_except("peft")
@pytest.mark.parametrize("to", ["peft", "gguf", "mlx"])
def test_a_result_is_evaluated_in_its_own_dialect(job, to):
    report = lorafold.combine([job.first], to=to, dry_run=True, **job.text)
    assert_evaluation(report.evaluation, next_tokens, job.tuned, job.tuned, job.bare)


def test_resize_takes_the_named_base_and_repeats_the_kl_in_its_own_fields(job, tmp_path):
    (tmp_path / "long.txt").write_text(" ".join([job.text["evaluate"].read_text()] * 8))
    text = {"calibrate": tmp_path / "long.txt", **job.text}
    report = lorafold.resize(job.first, tmp_path / "fitted", rank=1, **text)
    plain_svd = lorafold.resize(job.first, tmp_path / "plain", rank=1, **job.text)
    result = with_adapter(job.base, tmp_path / "plain")
    assert_evaluation(plain_svd.evaluation, next_tokens, job.tuned, result, job.bare)
    assert [report.kl, report.svd_kl] == [score.kl for score in report.evaluation.results]
    assert report.kl != report.svd_kl == pytest.approx(plain_svd.kl, rel=1e-3)


def test_extract_is_compared_with_the_fine_tune(job, tmp_path):
    report = lorafold.extract(job.base, job.merged, tmp_path / "out", rank=2, **job.text)
    result = with_adapter(job.base, tmp_path / "out")
    assert_evaluation(report.evaluation, next_tokens, job.tuned, result, job.bare)


def test_extract_evaluates_a_classifier_that_was_tuned_from_a_language_model(job, tmp_path):
    tuned = widths.randomised(models.load(job.base, "SequenceClassification", num_labels=3))
    widths.saved(tuned, tmp_path / "tuned")
    _, lines = answers.save_texts(tmp_path)
    report = lorafold.extract(job.base, tmp_path / "tuned", tmp_path / "out", rank=9, **lines)
    result = with_adapter(job.base, tmp_path / "out", "SequenceClassification", num_labels=3)
    logits = (torch.cat([found.logits for found in answers.of_lines(m)]) for m in (tuned, result))
    assert_figures(report.evaluation.results[0], *logits)


def test_evaluating_changes_no_tensor_of_the_result(job):
    for call, inputs in (
        (lorafold.combine, [[job.first]]),
        (lorafold.extract, [job.base, job.merged]),
    ):
        plain.assert_same(
            call(*inputs, rank=2, **job.text).tensors, call(*inputs, rank=2).tensors, 0
        )


def test_the_table_follows_the_verdict_and_json_has_its_figures(job, cli):
    arguments = ("verify", job.merged, job.first, "--evaluate", job.text["evaluate"])
    found = json.loads(cli(*arguments, "--json").out)["evaluation"]
    *_, table, key = cli(*arguments).out.split("\n\n")
    *_, header, reference, result, base = (row.split() for row in table.splitlines())
    assert "0 means the same answers" in key
    assert header == ["model", "loss", "KL", "same", "top-1"]
    assert reference[-3:] == [f"{found['reference']['loss']:.4f}", "-", "-"]
    assert (result[0], result[-1]) == ("checkpoint", "100.0%")
    assert float(base[2]) == pytest.approx(found["base"]["kl"], rel=1e-2)


@pytest.mark.parametrize(
    ("named", "error", "words"),
    [(None, UsageError, "need --base"), ("/no/such/base", InputError, "pass the base as --base")],
)
def test_a_base_that_the_config_does_not_give_is_asked_for(job, tmp_path, named, error, words):
    adapter = shutil.copytree(job.first, tmp_path / "adapter")
    models.edit_adapter_config(adapter, base_model_name_or_path=named)
    with pytest.raises(error, match=words):
        lorafold.combine([adapter], **job.text)
    assert lorafold.combine([adapter], base=job.base, **job.text).evaluation.base.kl > 0


def test_the_output_never_replaces_the_text(job, tmp_path):
    text = shutil.copy(job.text["evaluate"], tmp_path)
    with pytest.raises((OutputError, UsageError), match=r"text\.txt"):
        lorafold.extract(job.base, job.merged, tmp_path, rank=1, evaluate=text, force=True)
    with pytest.raises((OutputError, UsageError), match=r"text\.txt"):
        lorafold.combine([job.first], tmp_path, evaluate=text, force=True)


def test_a_diffusion_model_is_refused_before_any_work(job, tmp_path):
    unet, stages = pipelines.build("unet"), []
    style, updates = pipelines.adapter(unet, "unet.")
    save_file(unet.state_dict(), base := tmp_path / "unet.safetensors")
    tuned = pipelines.plus(unet.state_dict(), updates)
    options = job.text | {"progress": lambda *stage: stages.append(stage)}
    for call in (
        lambda: lorafold.combine([style], **options),
        lambda: lorafold.combine([style], base=base, **options),
        lambda: lorafold.verify(tuned, base, [style], **options),
        lambda: lorafold.extract(base, tuned, rank=2, **options),
    ):
        with pytest.raises(UnsupportedError, match="diffusion model"):
            call()
    assert not stages


def test_a_conv_rank_alone_limits_the_linear_layers_of_an_extraction_too():
    base = {"a.weight": plain.noise(9, 7), "b.weight": plain.noise(8, 5, 3, 3)}
    tuned = {name: weight + plain.noise(*weight.shape, seed=1) for name, weight in base.items()}
    report = lorafold.extract(base, tuned, conv_rank=2)
    assert [module.rank for module in report.modules] == [2, 2]
    assert any("linear layers are also kept to rank 2" in warning for warning in report.warnings)
    assert [m.rank for m in lorafold.extract(base, tuned, rank=4, conv_rank=2).modules] == [4, 2]
