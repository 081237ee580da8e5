"""`merge --stream` gives the bytes of a download and keeps no copy, against a stand-in Hub."""

import json
import os
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import lorafold
from lorafold.errors import InputError, OutputError, UsageError
from lorafold.storage import streaming
from tests.quantisation import integers
from tests.support import hub_server, models, pipelines, plain, quantised, widths

SHAPE, BLOCKS = (48, 40), 24
WEIGHTS = "model.safetensors"


@pytest.fixture
def server(tmp_path, monkeypatch):
    with hub_server.in_place_of_the_hub(tmp_path, monkeypatch) as hub:
        yield hub


@pytest.fixture
def job(tmp_path, server):
    """A base on the Hub of about 50 blocks, of which 14 fit in memory. Half of it is adapted."""
    tensors = plain.base_tensors(BLOCKS, shape=SHAPE)
    pairs = plain.factors(plain.projections(BLOCKS)[::2], SHAPE)
    base = plain.save_model(tmp_path / "base", tensors)
    return SimpleNamespace(
        base=base,
        tensors=tensors,
        commit=server.push("org/base", base),
        adapter=plain.save_peft(tmp_path / "adapter", pairs),
        out=tmp_path / "out",
        expected=plain.merged(tensors, pairs),
        size_bytes=(base / WEIGHTS).stat().st_size,
    )


def llama(folder, dtype=torch.bfloat16, **options):
    sizes = {"hidden_size": 96, "intermediate_size": 128, "head_dim": 16, "num_hidden_layers": 3}
    model = widths.transformer("llama", **sizes).to(dtype)
    model.save_pretrained(folder, **options)
    widths.tokenizer().save_pretrained(folder)
    names = [f"model.layers.{block}.self_attn.k_proj" for block in range(3)]
    return model, plain.save_peft(folder.with_name("adapter"), plain.factors(names, (48, 96)))


def shards(folder):
    _, adapter = llama(folder, max_shard_size="150kB")
    (folder / "empty.txt").touch()
    (folder / "tokenizer_config.json").write_text("{}", encoding="utf-16")
    return "org/base", adapter, "out", {}


def resharded(folder):
    options = {"max_shard_size": "100kB", "rounding": "stochastic", "dtype": "float16"}
    return "org/base", llama(folder)[1], "out", options


def single_file(folder):
    return f"hf://org/base@main/{WEIGHTS}", llama(folder)[1], "out.safetensors", {}


def archive(folder):
    model, adapter = llama(folder)
    (folder / WEIGHTS).unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return "org/base", adapter, "out", {}


def gguf_file(folder):
    model, adapter = llama(folder)
    quantised.save_model(folder / "model-Q8_0.gguf", model, quantised.Type.Q8_0)
    return "org/base/model-Q8_0.gguf", adapter, "out.gguf", {}


def split_gguf(folder):
    model, adapter = llama(folder)
    quantised.save_model(folder / "model.gguf", model, quantised.Type.Q4_0, split_max_tensors=11)
    return "org/base/model-00001-of-00003.gguf", adapter, "out.gguf", {}


def like_gguf(folder):
    like, adapter, out, _ = gguf_file(folder)
    return "org/base", adapter, out, {"like": like}


def quantised_anew(folder):
    llama(folder)
    return "org/base", (), "out", {"quantize": "fp8"}


def calibrated(folder):
    _, adapter = llama(folder)
    (text := folder.with_name("text.txt")).write_text(" ".join(widths.words(300)))
    options = {"calibrate": text, "windows": 4, "window_tokens": 32, "quantize": "int8"}
    return "org/base", adapter, "out", options


def packed(form):
    def save(folder):
        names = plain.projections(12)
        tensors = {key: part for name in names for key, part in form.tensors(name).items()}
        plain.save_model(folder, tensors, **form.config)
        adapter = plain.save_peft(folder.with_name("adapter"), plain.factors(names, form.shape))
        return "org/base", adapter, "out", {}

    return save


def pipeline(folder):
    (model := pipelines.build("flux")).save_pretrained(folder / "transformer")
    plain.save_model(folder / "vae", plain.base_tensors(shape=SHAPE))
    (folder / "model_index.json").write_text('{"transformer": [], "vae": []}')
    save_file(pipelines.adapter(model, "transformer.")[0], style := folder.with_name("a.sft"))
    return "org/base", style, "out", {}


BASES = {
    own.__name__: own
    for own in (shards, resharded, single_file, gguf_file, split_gguf, quantised_anew, pipeline)
} | {"gptq": packed(integers.Gptq(has_act_order=True)), "awq": packed(integers.Awq())}
READ_TWICE = {own.__name__: own for own in (archive, like_gguf, calibrated)}


def contents(path):
    return path.read_bytes() if path.is_file() else plain.listing(path)


@pytest.mark.slow_except("shards")
@pytest.mark.parametrize("kind", BASES | READ_TWICE)
def test_the_output_has_the_bytes_of_a_download(kind, server, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK_BYTES", (2**9, 2**11, 2**14))
    base, adapter, name, options = (BASES | READ_TWICE)[kind](tmp_path / "base")
    server.push("org/base", tmp_path / "base")
    report = lorafold.merge(base, adapter, tmp_path / "a" / name, stream=True, **options)
    assert not server.cache.exists()
    files = {exchange.name: len(exchange.whole) for exchange in server.log}
    if kind in BASES:
        assert report.streamed.size_bytes < 1.25 * sum(files.values())
    downloaded = lorafold.merge(base, adapter, tmp_path / "b" / name, **options)
    assert contents(tmp_path / "a" / name) == contents(tmp_path / "b" / name)
    assert (report.warnings, report.rounding) == (downloaded.warnings, downloaded.rounding)
    assert server.cached and downloaded.streamed is None


@pytest.mark.parametrize("in_memory", [False, True])
def test_each_byte_is_fetched_once_in_whole_blocks(job, server, in_memory):
    data = (job.base / WEIGHTS).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    entries = sorted(json.loads(data[8:end]).items(), key=lambda entry: entry[0][::-1])
    header = json.dumps(dict(entries), separators=(",", ":")).encode().ljust(end - 8)
    (job.base / WEIGHTS).write_bytes(data[:8] + header + data[end:])  # not in the values' order
    server.push("org/base", job.base)
    output = None if in_memory else job.out
    report = lorafold.merge("org/base", job.adapter, output, stream=True, workers=1)
    plain.assert_same(report.tensors or load_file(job.out / WEIGHTS), job.expected)
    assert sum(len(exchange.body) for exchange in server.ranges) == job.size_bytes
    assert len(server.ranges) <= job.size_bytes // hub_server.SMALL_BLOCKS[-1] + 3
    answers = [exchange for exchange in server.log if exchange.status == 206]
    assert report.as_dict()["streamed"] == {
        "size_bytes": sum(len(exchange.body) for exchange in answers),
        "requests": len(answers),
        "retries": 0,
    }


def test_a_dry_run_reads_only_headers(job):
    report = lorafold.merge("org/base", job.adapter, job.out, stream=True, dry_run=True)
    assert report.streamed.size_bytes < job.size_bytes / 10 and not job.out.exists()


def test_a_lone_adapter_is_downloaded_and_the_base_that_it_names_is_streamed(job, server):
    models.edit_adapter_config(job.adapter, base_model_name_or_path="org/base")
    server.push("org/lora", job.adapter)
    plain.assert_same(lorafold.merge("org/lora", stream=True).tensors, job.expected)
    assert server.cached == ["adapter_model.safetensors"]


def test_a_checkpoint_that_holds_its_base_is_streamed(job, server):
    factors = load_file(job.adapter / "adapter_model.safetensors")
    for name, tensor in job.tensors.items():
        is_adapted = plain.PREFIX + name.replace("weight", "lora_A.weight") in factors
        factors[plain.PREFIX + name.replace("weight", "base_layer." * is_adapted + "weight")] = (
            tensor
        )
    save_file(factors, job.base / WEIGHTS)
    shutil.copy(job.adapter / "adapter_config.json", job.base)
    server.push("org/whole", job.base)
    plain.assert_same(lorafold.merge("org/whole", stream=True).tensors, job.expected)
    assert not server.cached


def test_a_base_in_the_cache_is_read_from_there_even_offline(job, server, cli, monkeypatch):
    lorafold.merge("org/base", job.adapter, job.out)
    done = cli("merge", "org/base", job.adapter, "-o", job.out, "--force", "--stream")
    assert "nothing, since the cache has the base" in done.out and not server.ranges
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    plain.assert_same(lorafold.merge("org/base", job.adapter, stream=True).tensors, job.expected)


def test_offline_mode_is_named_even_if_the_cache_has_the_config(job, server, monkeypatch):
    huggingface_hub.HfApi(server.urls["hub"]).hf_hub_download("org/base", "config.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"org/base .*HF_HUB_OFFLINE is set"):
        lorafold.merge("org/base", job.adapter, job.out, stream=True)


def test_a_local_base_is_merged_with_a_warning(job):
    report = lorafold.merge(job.base, job.adapter, stream=True)
    plain.assert_same(report.tensors, job.expected)
    assert report.streamed is None and "--stream has no effect" in report.warnings[0]


def test_ray_is_refused_before_any_request(job, server):
    with pytest.raises(UsageError, match="--stream cannot go with --ray"):
        lorafold.merge("org/base", job.adapter, job.out, stream=True, ray="local")
    assert not server.log


def test_a_broken_tokenizer_config_is_refused_as_in_a_download(job, server):
    (job.base / "tokenizer_config.json").write_text("{")
    server.push("org/base", job.base)
    with pytest.raises(InputError, match=r"tokenizer_config\.json is not valid JSON"):
        lorafold.merge("org/base", job.adapter, job.out, stream=True)


def test_a_damaged_archive_is_refused_as_in_a_download(server, tmp_path):
    base, adapter, _, _ = archive(tmp_path / "base")
    data = bytearray((path := tmp_path / "base/pytorch_model.bin").read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    server.push(base, path.parent)
    with pytest.raises(InputError, match="fails the archive's own checksum"):
        lorafold.merge(base, adapter, tmp_path / "out", stream=True)


def test_every_kind_of_request_is_retried(job, server):
    seen = set()

    def fail_at_first(exchange):
        if (key := (exchange.server, exchange.name, exchange.span)) not in seen:
            seen.add(key)
            exchange.refuse(503)

    server.fault = fail_at_first
    report = lorafold.merge("org/base", job.adapter, stream=True)
    plain.assert_same(report.tensors, job.expected)
    assert report.streamed.retries > 40


def push_other_weights(job, server):
    save_file({name: 2 * tensor for name, tensor in job.tensors.items()}, job.base / WEIGHTS)
    return server.push("org/base", job.base)


def test_a_push_during_the_run_changes_nothing(job, server):
    newer = push_other_weights(job, server)
    server.heads["org/base"] = job.commit
    server.fault = lambda _: server.heads.update({"org/base": newer})
    report = lorafold.merge("org/base", job.adapter, stream=True)
    plain.assert_same(report.tensors, job.expected)
    assert report.hub_commits == {"org/base": job.commit}


def break_off(job, server, **options):
    """Runs a merge whose server fails for good after two thirds of the weights."""

    def fail_late(exchange):
        if exchange.span and exchange.span.start > job.size_bytes * 2 / 3:
            exchange.refuse(503)

    server.fault = fail_late
    with pytest.raises(InputError, match=r"cannot stream org/base/model\.safetensors.*503"):
        lorafold.merge("org/base", job.adapter, job.out, stream=True, workers=1, **options)
    server.fault = lambda _: None
    assert not job.out.exists()


def test_a_failed_run_leaves_nothing(job, server):
    before = plain.listing(job.out.parent)
    break_off(job, server)
    assert plain.listing(job.out.parent) == before


@pytest.mark.slow_except("False")
@pytest.mark.parametrize("has_moved", [False, True])
def test_a_resumed_run_fetches_the_rest_from_the_same_commit(job, server, tmp_path, has_moved):
    lorafold.merge("org/base", job.adapter, tmp_path / "unbroken", stream=True)
    break_off(job, server, resume=True)
    if has_moved:
        push_other_weights(job, server)
    report = lorafold.merge("org/base", job.adapter, job.out, stream=True, resume=True)
    assert plain.listing(job.out) == plain.listing(tmp_path / "unbroken")
    assert report.streamed.size_bytes < job.size_bytes / 2
    assert report.hub_commits == {"org/base": job.commit}
    assert ["has moved on" in warning for warning in report.warnings] == [True] * has_moved


def test_a_run_is_not_resumed_from_another_commit_or_from_a_download(job, server):
    break_off(job, server, resume=True)
    with pytest.raises(OutputError, match="it was begun with --stream"):
        lorafold.merge("org/base", job.adapter, job.out, resume=True)
    push_other_weights(job, server)
    del server.commits[job.commit]
    with pytest.raises(OutputError, match=f"it read org/base at {job.commit[:7]}.*delete"):
        lorafold.merge("org/base", job.adapter, job.out, stream=True, resume=True)


@pytest.mark.slow
def test_the_command_takes_the_endpoint_and_the_token_from_the_environment(job, server, tmp_path):
    server.gated = True
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("HF_")}
    own = {"HF_ENDPOINT": server.urls["hub"], "HF_TOKEN": hub_server.TOKEN}
    own["HF_HOME"] = str(tmp_path / "home")
    done = plain.run(
        "merge", "org/base", job.adapter, "-o", job.out, "--stream", env=inherited | own
    )
    assert not done.returncode, done.stderr
    assert "kB in 3 requests" in done.stdout
    plain.assert_same(load_file(job.out / WEIGHTS), job.expected)


def test_a_gguf_result_does_not_miss_the_generation_config(tmp_path):
    _, adapter, _, _ = gguf_file(tmp_path / "base")
    (adapter / "generation_config.json").write_text('{"temperature": 0.5}')
    for base, is_missed in (("model-Q8_0.gguf", False), (WEIGHTS, True)):
        report = lorafold.merge(tmp_path / "base" / base, adapter, tmp_path / base)
        assert any("lacks generation_config.json" in w for w in report.warnings) == is_missed
        assert str(adapter / "generation_config.json") in report.left_out
