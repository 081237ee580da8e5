"""`--calibrate` of resize and extract, judged by the stored result as PEFT runs it."""

from dataclasses import dataclass
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

import lorafold
from lorafold.calibration.adapters import distilling, memory, sensitivity
from lorafold.errors import UnsupportedError, UsageError
from tests.support import gguf_files, gguf_models, models, quantised, widths

SMALL = {"windows": 6, "window_tokens": 16}


@dataclass
class Job:
    base: Path
    adapter: Path
    text: Path

    def resize(self, output=None, **options):
        usual = {"base": self.base, "calibrate": self.text, **SMALL}
        return lorafold.resize(self.adapter, output, **usual | options)


def text_in(folder):
    """One window over and over, so that a test knows the held-back text."""
    (folder / "a.txt").write_text(" ".join(WORDS * 12))
    return folder / "a.txt"


WORDS = [word[:2] for word in widths.words(15)]
TOKENS = widths.tokenizer()(" ".join(WORDS), return_tensors="pt")["input_ids"]


def job_of(folder, family, targets, task=None, changes=None, **options):
    base = widths.saved(models.build(family, task, **changes or {}), folder / "base")
    models.train(base, folder / "adapter", models.lora(targets, r=6, **options), task)
    return Job(base, folder / "adapter", text_in(folder))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return job_of(tmp_path_factory.mktemp("llama"), "llama", "all-linear")


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(distilling, "_LEAST_STEPS", 4)


@pytest.fixture
def trained_losses(monkeypatch):
    """The held-back losses that training sees, with its pairs beside the model's weights."""
    losses, measure = [], distilling.Teacher.held_back_loss

    def spy(teacher, network, hook=None):
        loss = measure(teacher, network, hook)
        losses.extend([loss] if hook else [])
        return loss

    monkeypatch.setattr(distilling.Teacher, "held_back_loss", spy)
    return losses


@torch.no_grad()
def answers(base, adapter=None, task="CausalLM"):
    model = models.load(base, task)
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    return model(input_ids=TOKENS)[0][0].double()


def kl(reference, other):
    log_p, log_q = reference.log_softmax(1), other.log_softmax(1)
    return (log_p.exp() * (log_p - log_q)).sum(1).mean().item()


def assert_distilled(report, trained_losses):
    done = report.calibration
    assert (done.result, done.uncalibrated) == ("distilled", ())
    assert done.loss < done.weighted_loss and done.loss < done.svd_loss
    assert done.loss == pytest.approx(min(trained_losses), rel=2e-3)


STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
KINDS = {
    "rslora": ("llama", "all-linear", {"use_rslora": True}),
    "tables": ("llama", ["embed_tokens", "lm_head", "v_proj"], {}),
    "tied base": ("gpt2", ["wte", "c_attn", "c_proj"], {"fan_in_fan_out": True}),
    "fused": ("gpt_neox", ["query_key_value"], {}),
    "experts": ("mixtral", ["q_proj"], STACKS),
    "transposed experts": ("gpt_oss", ["q_proj"], STACKS),
    "saved head": ("llama", ["v_proj", "up_proj"], {"modules_to_save": ["lm_head"]}),
}


@pytest.mark.slow_except("rslora")
@pytest.mark.parametrize("kind", KINDS)
def test_the_losses_are_those_of_the_stored_adapters_in_peft(kind, tmp_path, trained_losses):
    family, targets, options = KINDS[kind]
    job = job_of(tmp_path, family, targets, **options)
    report = job.resize(tmp_path / "new", rank=2)
    lorafold.resize(job.adapter, tmp_path / "plain", rank=2)
    old, new, plain = (answers(job.base, tmp_path / name) for name in ("adapter", "new", "plain"))
    assert_distilled(report, trained_losses)
    found = [report.calibration.loss, report.calibration.svd_loss]
    assert found == pytest.approx([kl(old, new), kl(old, plain)], rel=2e-3)
    assert report.calibration.held_back_tokens == 4 * 16


@pytest.mark.slow_except("gemma2")
@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_logits_that_the_model_caps_or_scales_are_compared_as_such(family, tmp_path):
    settings = {"gemma2": {"final_logit_softcapping": 0.7}, "granite": {"logits_scaling": 3.0}}
    model = widths.transformer(family, num_key_value_heads=3, **settings[family])
    job = Job(widths.saved(model, tmp_path / "base"), tmp_path / "adapter", text_in(tmp_path))
    models.attach(model, models.lora(["v_proj"], r=6)).save_pretrained(job.adapter)
    done = job.resize(tmp_path / "new", rank=2).calibration
    expected = kl(answers(job.base, job.adapter), answers(job.base, tmp_path / "new"))
    assert done.result == "distilled" and done.loss == pytest.approx(expected, rel=2e-3)


@pytest.mark.slow_except("gguf-8")
@pytest.mark.parametrize("kind", [quantised.Type.F32, quantised.Type.Q8_0])
@pytest.mark.parametrize("dialect", ["peft", "gguf"])
def test_a_gguf_base_is_calibrated_in_its_own_order_of_rows(
    kind, dialect, tmp_path, trained_losses
):
    model, adapter = gguf_models.build("mixtral"), tmp_path / "adapter"
    folder = widths.saved(model, tmp_path / "base")
    gguf_files.save(file := tmp_path / "base.gguf", model, "mixtral", kind)
    gguf_models.adapt(model, adapter)
    if dialect == "gguf":
        adapter = lorafold.convert(adapter, tmp_path / "a.gguf", to="gguf", base=folder).output
    report = Job(file, adapter, text_in(tmp_path)).resize(rank=1, tokenizer=folder)
    assert_distilled(report, trained_losses)


QUICK = ("qwen3_next", "gemma4_text", "mamba", "bloom", "llama4_text")


@pytest.mark.slow_except("bloom")
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK else pytest.mark.sweep) for n in gguf_models.MODELS],
)
def test_every_family_is_calibrated_whole_and_by_block(name, tmp_path, monkeypatch, trained_losses):
    model = gguf_models.build(name)
    job = Job(widths.saved(model, tmp_path / "base"), tmp_path / "adapter", text_in(tmp_path))
    widths.tokenizer().save_pretrained(tmp_path / "tokenizer")
    gguf_models.adapt(model, job.adapter)
    options = {"rank": 1, "tokenizer": tmp_path / "tokenizer", "windows": 1}
    whole = job.resize(**options).calibration
    assert min(trained_losses) < whole.weighted_loss
    # So short a text leaves the plain SVD ahead in a few families.
    assert whole.loss == pytest.approx(min(*trained_losses, whole.svd_loss), rel=2e-3)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1000)
    by_block = job.resize(**options).calibration
    assert by_block.weighted_loss == pytest.approx(whole.weighted_loss, rel=1e-2)


@pytest.mark.slow_except("bert-SequenceClassification")
@pytest.mark.parametrize(("family", "task"), [("bert", "SequenceClassification"), ("bert", "")])
def test_an_encoder_is_fitted_to_its_last_states(family, task, tmp_path, trained_losses):
    job = job_of(tmp_path, family, ["query", "value"], task)
    report = job.resize(tmp_path / "new", rank=2)
    assert_distilled(report, trained_losses)
    assert report.calibration.measure == "states"
    if not task:
        old, new = (answers(job.base, tmp_path / name, "") for name in ("adapter", "new"))
        expected = (old - new).square().sum() / old.square().sum()
        assert report.calibration.loss == pytest.approx(expected.item(), rel=2e-3)


def test_dora_is_weighted_but_not_distilled(tmp_path):
    job = job_of(tmp_path, "llama", "all-linear", use_dora=True)
    report = job.resize(tmp_path / "new", rank=2)
    expected = kl(answers(job.base, job.adapter), answers(job.base, tmp_path / "new"))
    assert report.calibration.result == "weighted"
    assert report.calibration.loss == pytest.approx(expected, rel=2e-3)
    assert any("DoRA" in warning for warning in report.warnings)


@pytest.mark.slow
def test_modules_that_text_never_reaches_keep_the_plain_svd(tmp_path):
    job = job_of(tmp_path, "llava", ["v_proj"])
    report, plain = job.resize(rank=2), lorafold.resize(job.adapter, rank=2)
    tower = [module.name for module in report.modules if "vision" in module.name]
    assert tower and list(report.calibration.uncalibrated) == tower
    assert any("to the plain SVD" in warning for warning in report.warnings)
    for key, values in plain.tensors.items():
        assert torch.allclose(report.tensors[key], values) == ("vision" in key)
    assert job.resize(max_size=plain.size_bytes).size_bytes <= plain.size_bytes


def test_a_size_goes_to_the_modules_that_bear_on_the_answers(tmp_path):
    model = models.build("llama")
    model.model.layers[0].self_attn.o_proj.weight.data *= 1e-3  # which mutes that block's values
    job = Job(widths.saved(model, tmp_path / "base"), tmp_path / "adapter", text_in(tmp_path))
    models.train(job.base, job.adapter, models.lora(["v_proj"], r=6))
    limit = job.resize(rank=3).size_bytes + 50
    report = job.resize(max_size=limit)
    assert [module.rank for module in report.modules] == [1, 5] and report.size_bytes <= limit


@pytest.mark.slow
def test_a_rule_goes_by_the_worth_of_the_directions(llama):
    report, plain = (
        llama.resize(rule="sv_fro=0.9"),
        lorafold.resize(llama.adapter, rule="sv_fro=0.9"),
    )
    assert report.size_bytes < plain.size_bytes and report.calibration.result == "distilled"


@pytest.mark.slow
def test_a_model_that_does_not_fit_is_weighted_alike_one_block_at_a_time(llama, monkeypatch):
    whole = llama.resize(rank=2).calibration
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1000)
    report = llama.resize(rank=2)
    done = report.calibration
    assert (done.result, done.steps, done.fits_in_memory) == ("weighted", 0, False)
    assert done.loss == pytest.approx(whole.weighted_loss, rel=1e-3)
    assert any("only weighted by the text" in warning for warning in report.warnings)


@pytest.mark.one_case_in(2)
@pytest.mark.parametrize("size", [{"rank": 2}, {"max_size": 9000}])
def test_a_result_that_is_worse_on_held_back_text_gives_way(size, llama, monkeypatch):
    ordered = sensitivity.Sensitivity.ordered

    def backwards(self, answers):
        pair, values = ordered(self, answers)
        return sensitivity.OrderedPair(type(pair)(pair.up.flip(1), pair.down.flip(0)), values)

    monkeypatch.setattr(sensitivity.Sensitivity, "ordered", backwards)
    report = llama.resize(**size)
    assert report.calibration.result == "svd"
    assert report.calibration.loss == report.calibration.svd_loss
    assert report.error == report.svd_error
    assert any("the result is the plain SVD" in warning for warning in report.warnings)


def test_the_summary_says_what_calibration_did(llama, cli):
    texts = "--calibrate", llama.text, "--windows", 6, "--window-tokens", 16
    shown = cli("resize", llama.adapter, "--rank", 2, "--base", llama.base, "--dry-run", *texts)
    assert "weighted on 96 tokens, then distilled for 4 steps" in shown.out
    assert "the plain SVD's" in shown.out and "no adapter" not in shown.err


@pytest.mark.slow
def test_the_result_is_the_same_on_any_number_of_workers(llama):
    first, second = (llama.resize(rank=2, workers=workers).tensors for workers in (1, 2))
    assert all(torch.equal(values, second[key]) for key, values in first.items())


def test_nothing_is_run_if_no_module_loses_rank(llama):
    report = llama.resize(rank=6)
    assert report.calibration is None
    assert any("--calibrate has no effect" in warning for warning in report.warnings)


def test_a_model_with_an_encoder_and_a_decoder_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="an encoder and a decoder"):
        job_of(tmp_path, "t5", ["q"]).resize(rank=2)


def fine_tune(folder, family):
    model = models.build(family)
    base = widths.saved(model, folder / "base")
    for name, values in model.named_parameters():
        if values.ndim == 2 and "embed" not in name and "wte" not in name and "wpe" not in name:
            values.data += 0.03 * torch.randn_like(values)
    return base, widths.saved(model, folder / "tuned")


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize("size", [{"rank": 2}, {"max_size": 16000}, {"rule": "sv_fro=0.6"}])
def test_an_extraction_is_fitted_to_the_fine_tune(size, tmp_path, trained_losses):
    base, tuned = fine_tune(tmp_path, "llama")
    options = {"calibrate": text_in(tmp_path), "resume": True, **SMALL, **size}
    report = lorafold.extract(base, tuned, tmp_path / "new", **options)
    assert_distilled(report, trained_losses)
    expected = kl(answers(tuned), answers(base, tmp_path / "new"))
    assert report.calibration.loss == pytest.approx(expected, rel=2e-3)
    assert report.size_bytes <= size.get("max_size", report.size_bytes)

    merged = lorafold.merge(base, tmp_path / "new").tensors
    old, new = (load_file(folder / "model.safetensors") for folder in (base, tuned))
    for module in report.modules:
        key = f"{module.name}.weight"
        error = torch.dist(merged[key], new[key]) / torch.dist(old[key], new[key])
        assert module.error == pytest.approx(error.item(), rel=1e-3)
        assert module.error > module.svd_error


@pytest.mark.slow
def test_weights_that_are_cut_as_they_are_loaded_are_extracted_right(tmp_path, trained_losses):
    base, tuned = fine_tune(tmp_path, "nomic_bert")
    report = lorafold.extract(
        base, tuned, rank=2, only="layers", calibrate=text_in(tmp_path), **SMALL
    )
    assert_distilled(report, trained_losses)


def test_an_extraction_cannot_be_calibrated_to_an_error(tmp_path):
    with pytest.raises(UsageError, match="not --max-error"):
        lorafold.extract(tmp_path, tmp_path, max_error=0.1, calibrate=text_in(tmp_path))


def test_a_text_too_short_to_check_on_gives_the_plain_svd(llama, tmp_path):
    (short := tmp_path / "short.txt").write_text("w2 w3 w4 w5 w6 w7")
    report = llama.resize(rank=2, calibrate=short)
    assert report.calibration is None
    assert any("give more text" in warning and "SVD" in warning for warning in report.warnings)
    expected = lorafold.resize(llama.adapter, rank=2).tensors
    torch.testing.assert_close(dict(report.tensors), dict(expected), atol=0, rtol=0)
