"""A calibrated merge behaves more like base plus adapter, as transformers' model measures it."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lorafold
from lorafold.errors import LorafoldError
from tests.support import gguf_files, gguf_models, plain, quantised, tiny, widths

WINDOW = 32
TEXTS = {"windows": 16, "window_tokens": WINDOW}
LAYER = "model.layers.0.self_attn.q_proj.weight"


def write_text(path, seed, count=600):
    """Few words, so that the layers' inputs have strong directions, as in a real model."""
    path.write_text(" ".join(f"w{int(w[1:]) % 12 + 2}" for w in widths.words(count, seed)))
    return path


class Job:
    """A tiny model in floats and in int4, an adapter, and two texts."""

    def __init__(self, folder, name="mistral"):
        self.folder, self.name = folder, name
        self.floats = widths.saved(gguf_models.build(name), folder / "floats")
        self.adapter, self.int4 = folder / "adapter", folder / "int4"
        gguf_models.adapt(gguf_models.build(name), self.adapter)
        self.adapters = [(self.adapter, 0.1)]
        self.text, self.other = write_text(folder / "a.txt", 1), write_text(folder / "b.txt", 2)
        self.options = {"calibrate": self.text, **TEXTS}

    def as_gguf(self):
        model = gguf_models.build(self.name)
        path = self.folder / "q4.gguf"
        if self.name == "mistral":
            return quantised.save_model(path, model, quantised.Type.Q4_0)
        gguf_files.save(floats := self.folder / "f32.gguf", model, self.name)
        lorafold.merge(floats, output=path, quantize="Q4_0")
        return path


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    own = Job(tmp_path_factory.mktemp("calibrated"))
    lorafold.merge(own.floats, output=own.int4, quantize="int4")
    return own


def unpacked(folder):
    """The weights of an int4 folder, decoded in float64 without lorafold."""
    tensors = load_file(folder / "model.safetensors")
    for name in [key.removesuffix("_packed") for key in tensors if key.endswith("_packed")]:
        pairs, scales = (
            tensors.pop(f"{name}_packed").view(torch.uint8),
            tensors.pop(f"{name}_scale"),
        )
        codes = torch.stack([pairs & 15, pairs >> 4], 2).view(*scales.shape, -1).double() - 8
        tensors[name] = (codes * scales[..., None]).flatten(1)
        del tensors[f"{name}_shape"]
    return tensors


def updates(job):
    factors = load_file(job.adapter / "adapter_model.safetensors")
    return {
        key.removeprefix(plain.PREFIX).replace(".lora_A", ""): (
            0.1 * 1.5 * factors[key.replace("_A", "_B")].double() @ down.double()
        )
        for key, down in factors.items()
        if ".lora_A" in key
    }


def kl_in_transformers(job, exact, weights):
    words, step = [int(word[1:]) for word in job.other.read_text().split()], WINDOW - 1
    tokens = torch.tensor([[1, *words[n * step : (n + 1) * step]] for n in range(16)])
    model, found = gguf_models.build(job.name), []
    for own in (exact, weights):
        assert not model.load_state_dict(own, strict=False).unexpected_keys
        with torch.no_grad():
            found.append(model(tokens).logits[:, :-1].double().log_softmax(-1))
    return (found[0].exp() * (found[0] - found[1])).sum(-1).mean().item()


def weights_of(folder):
    """The bytes after the header, whose recipe differs with the options."""
    data = (folder / "model.safetensors").read_bytes()
    return data[8 + int.from_bytes(data[:8], "little") :]


def test_the_result_is_nearer_and_the_report_describes_what_was_written(job, tmp_path):
    report = lorafold.merge(
        job.int4, job.adapters, tmp_path / "a", evaluate=job.other, **job.options
    )
    lorafold.merge(job.int4, job.adapters, tmp_path / "plain")
    base, changes, written = unpacked(job.int4), updates(job), unpacked(tmp_path / "a")
    exact = base | {name: base[name] + change for name, change in changes.items()}
    assert report.kl == pytest.approx(kl_in_transformers(job, exact, written), rel=0.01)
    expected = kl_in_transformers(job, exact, unpacked(tmp_path / "plain"))
    assert report.plain_kl == pytest.approx(expected, rel=0.01)
    assert report.kl < 0.7 * report.plain_kl

    meant = torch.cat([change.flatten() for change in changes.values()])
    shown = torch.cat([(written[name] - base[name]).flatten() for name in changes])
    assert report.rounding.kept == pytest.approx((shown @ meant / (meant @ meant)).item(), 1e-3)
    assert report.rounding.error == pytest.approx(
        ((shown - meant).norm() / meant.norm()).item(), 1e-3
    )
    assert set(report.calibration.fitted) == set(changes) and not report.warnings
    assert report.calibration.held_back_tokens == 2 * WINDOW
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "plain"]
    assert lorafold.verify(tmp_path / "a", job.int4, job.adapters)
    assert not lorafold.verify(tmp_path / "a", job.int4, [(job.adapter, 0.3)])


def test_the_bytes_are_the_same_in_memory_and_for_any_number_of_workers(job, tmp_path):
    lorafold.merge(job.int4, job.adapters, tmp_path / "out", workers=1, **job.options)
    tensors = lorafold.merge(job.int4, job.adapters, workers=3, **job.options).tensors
    written = load_file(tmp_path / "out" / "model.safetensors")
    assert written.keys() == tensors.keys()
    assert all(torch.equal(written[key], tensors[key]) for key in written)


@pytest.mark.sweep
def test_ray_gives_the_same_bytes(job, tmp_path):
    pytest.importorskip("ray")
    for name, ray in (("threads", None), ("ray", "local")):
        lorafold.merge(job.int4, job.adapters, tmp_path / name, ray=ray, **job.options)
    assert weights_of(tmp_path / "ray") == weights_of(tmp_path / "threads")


@pytest.mark.slow
def test_a_resumed_run_gives_the_same_bytes_and_notices_another_text(job, tmp_path):
    def interrupt(stage, done, total):
        if stage == "Merging" and done > total / 2:
            raise KeyboardInterrupt

    def run(name, **options):
        return lorafold.merge(job.int4, job.adapters, tmp_path / name, **job.options | options)

    with pytest.raises(KeyboardInterrupt):
        run("out", resume=True, progress=interrupt)
    with pytest.raises(LorafoldError, match="resume"):
        run("out", resume=True, calibrate=job.other)
    run("out", resume=True)
    run("whole")
    assert weights_of(tmp_path / "out") == weights_of(tmp_path / "whole")


def test_rows_that_no_update_moves_keep_their_bytes(job, tmp_path):
    factors = load_file(job.adapter / "adapter_model.safetensors")
    for key in (key for key in factors if "lora_B" in key):
        factors[key][8 * ("layers.0.self_attn.q_proj" in key) :] = 0
    (adapter := tmp_path / "adapter").mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_bytes(
        (job.adapter / "adapter_config.json").read_bytes()
    )
    report = lorafold.merge(job.int4, [(adapter, 0.1)], **job.options)
    assert report.calibration.fitted == (LAYER,)
    for key, old in load_file(job.int4 / "model.safetensors").items():
        first = 8 * key.startswith(LAYER)
        assert torch.equal(report.tensors[key][first:], old[first:])


def test_a_fit_that_does_worse_on_the_held_back_text_is_not_kept(job, tmp_path):
    # Only the last window is held back, and the words before it are another one alone.
    (text := tmp_path / "odd.txt").write_text(" ".join(["w2"] * 7 * 63 + widths.words(63)))
    options = {"calibrate": text, "windows": 8, "window_tokens": 64}
    report = lorafold.merge(job.int4, job.adapters, **options)
    rounded = lorafold.merge(job.int4, job.adapters).tensors
    assert report.calibration.no_better
    for name in report.calibration.no_better:
        for key in (f"{name}_packed", f"{name}_scale"):
            assert torch.equal(report.tensors[key], rounded[key])


@pytest.mark.slow_except("int4")
@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
def test_a_new_format_is_fitted_too(job, kind):
    report = lorafold.merge(
        job.floats, job.adapters, quantize=kind, evaluate=job.other, **job.options
    )
    assert report.kl < 0.7 * report.plain_kl


@pytest.mark.slow
def test_a_result_like_a_gguf_file_has_its_head_fitted_too(job, tmp_path):
    options = {"like": job.as_gguf(), "evaluate": job.other, **job.options}
    report = lorafold.merge(job.floats, job.adapters, tmp_path / "out.gguf", **options)
    assert report.kl < 0.7 * report.plain_kl
    assert "output.weight" in report.calibration.fitted
    assert report.calibration.not_fitted == ("token_embd.weight",)


@pytest.mark.slow_except("gpt2")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("mixtral", "gpt2") else pytest.mark.sweep)
        for name in gguf_files.HEADERS
        if name != "glm4v"
    ],
)
def test_a_gguf_base_of_any_architecture_is_fitted(name, tmp_path):
    own = Job(tmp_path, name)
    options = {"tokenizer": own.floats, "evaluate": own.other, **own.options}
    report = lorafold.merge(own.as_gguf(), own.adapters, tmp_path / "out.gguf", **options)
    assert report.kl < report.plain_kl
    assert len(report.calibration.fitted) > len(report.calibration.no_better)


@pytest.mark.slow
def test_experts_with_few_tokens_or_none_are_no_worse(tmp_path):
    own = Job(tmp_path, "mixtral")
    (text := tmp_path / "short.txt").write_text("w2 w3 w2")
    options = {"tokenizer": own.floats, "evaluate": own.other, "calibrate": text}
    report = lorafold.merge(own.as_gguf(), own.adapters, tmp_path / "out.gguf", **options)
    assert report.kl < 1.5 * report.plain_kl
    assert any("give more text" in warning for warning in report.warnings)


def test_evaluate_alone_changes_no_byte_and_also_measures_floats(job, tmp_path):
    texts = {"evaluate": job.other, "window_tokens": WINDOW}
    report = lorafold.merge(job.int4, job.adapters, tmp_path / "a", **texts)
    lorafold.merge(job.int4, job.adapters, tmp_path / "b")
    assert weights_of(tmp_path / "a") == weights_of(tmp_path / "b")
    assert report.calibration is None and report.kl == report.plain_kl
    half, whole = (
        lorafold.merge(job.int4, job.adapters, dtype=dtype, **texts).kl
        for dtype in ("bf16", "fp32")
    )
    assert whole < 1e-9 < half < report.kl / 10


def test_a_result_in_floats_names_the_remedy(job):
    for base, options, remedy in (
        (job.floats, {}, "--quantize TYPE"),
        (job.int4, {"dtype": "float16"}, "--quantize same"),
    ):
        report = lorafold.merge(base, job.adapters, **job.options, **options)
        assert report.calibration is None and remedy in report.warnings[-1]


def test_a_dry_run_reads_no_text(job, tmp_path):
    (empty := tmp_path / "empty.txt").touch()
    report = lorafold.merge(job.int4, job.adapters, dry_run=True, calibrate=empty, evaluate=empty)
    assert report.calibration is None and report.kl is None and not report.warnings
    with pytest.raises(LorafoldError, match="no text"):
        lorafold.merge(job.int4, job.adapters, tmp_path / "out", calibrate=empty)
    assert list(tmp_path.iterdir()) == [empty]


def test_another_kind_of_model_is_refused_before_any_work(job, tmp_path):
    tiny.build("bert").save_pretrained(tmp_path / "bert")
    options = {"calibrate": job.text, "progress": lambda *_: pytest.fail("work began")}
    with pytest.raises(LorafoldError, match="causal language model"):
        lorafold.merge(tmp_path / "bert", output=tmp_path / "out", quantize="int8", **options)


def test_the_terminal_shows_the_fit_and_both_divergences(job):
    from lorafold.cli.merge import lines

    report = lorafold.merge(job.int4, job.adapters, evaluate=job.other, **job.options)
    shown = " ".join(" ".join(lines(report)).split())
    assert f"{report.kl:.3g} nats a token" in shown and f"has {report.plain_kl:.3g}" in shown
    assert "(512 tokens), of which 64 were held back" in shown and "fitted 14 weights" in shown


@pytest.mark.sweep
def test_bitsandbytes_is_fitted_only_where_it_keeps_its_format(job, tmp_path):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job.floats, quantization_config=config, device_map="cpu"
    )
    base, options = widths.saved(model, tmp_path / "base"), {"evaluate": job.other, **job.options}
    report = lorafold.merge(base, job.adapters, quantize="same", **options)
    assert report.kl < 0.7 * report.plain_kl
    report = lorafold.merge(base, job.adapters, **options)
    assert report.calibration is None and "--quantize same" in report.warnings[-1]


@pytest.mark.slow
def test_a_k_quant_that_is_widened_names_the_remedy_and_a_tied_head_is_fitted(job, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=96, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    floats = quantised.save_model(tmp_path / "f32.gguf", transformers.LlamaForCausalLM(config))
    options = {"tokenizer": job.floats, "evaluate": job.other, **job.options}
    report = lorafold.merge(floats, output=tmp_path / "q4.gguf", quantize="Q4_K_M", **options)
    assert report.kl < 0.5 * report.plain_kl and "token_embd.weight" in report.calibration.fitted

    pairs = plain.factors(["model.layers.0.mlp.up_proj"], (256, 256))
    adapters = [(plain.save_peft(tmp_path / "adapter", pairs), 0.01)]
    report = lorafold.merge(tmp_path / "q4.gguf", adapters, tmp_path / "out.gguf", **options)
    assert report.kl < report.plain_kl and "--quantize same" in report.warnings[-1]


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["mixtral", "gemma3", "qwen3_next"])
def test_a_folder_of_another_architecture_is_quantised_and_fitted(name, tmp_path):
    own = Job(tmp_path, name)
    options = {"quantize": "int8", "evaluate": own.other, **own.options}
    report = lorafold.merge(own.floats, own.adapters, tmp_path / "out", **options)
    assert report.kl < report.plain_kl and report.calibration.fitted


def test_a_fit_that_keeps_nearly_nothing_of_the_update_says_so(job):
    report = lorafold.merge(job.int4, (job.adapter, 0.003), **job.options)
    assert report.calibration.fitted and report.rounding.kept < 0.1
    assert any("even with calibration only" in warning for warning in report.warnings)
