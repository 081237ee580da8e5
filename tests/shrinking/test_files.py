"""What shrink reads and writes around the tensors."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import lorafold
from lorafold.errors import LorafoldError, MismatchError, OutputError, UsageError
from lorafold.shrinking.pruning import AxisPick, PrunedTensor
from lorafold.storage.sources import in_memory
from tests.support import plain, widths


@pytest.fixture
def pipeline(tmp_path):
    root = tmp_path / "pipeline"
    widths.pixart().save_pretrained(root / "transformer", max_shard_size="300kB")
    (root / "vae").mkdir()
    (root / "vae" / "diffusion_pytorch_model.safetensors").write_bytes(b"the decoder")
    (root / "whole.safetensors").write_bytes(b"the old model")
    (root / "model_index.json").write_text('{"transformer": [], "vae": []}')
    return root


def test_a_pipeline_keeps_its_other_components(pipeline, tmp_path):
    report = lorafold.shrink(pipeline, out := tmp_path / "out", hidden=64)
    assert (out / "vae" / "diffusion_pytorch_model.safetensors").read_bytes() == b"the decoder"
    assert (out / "model_index.json").exists()
    assert report.left_out == ("whole.safetensors",)
    assert widths.loaded(widths.pixart(), out / "transformer").inner_dim == 64
    with pytest.raises(OutputError, match="the input"):
        lorafold.shrink(pipeline, pipeline / "transformer", hidden=64, force=True)


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pth"])
def test_bare_weights_of_an_older_pixart_need_their_config(name, pipeline, tmp_path):
    model, config = widths.pixart(), pipeline / "transformer" / "config.json"
    config.write_text(config.read_text().replace("PixArtTransformer", "Transformer"))
    state = model.state_dict() | {"caption_projection.y_embedding": torch.ones(3, 20)}
    (torch.save if name.endswith("pth") else save_file)(state, bare := tmp_path / name)
    with pytest.raises(UsageError, match="--config"):
        lorafold.shrink(bare, hidden=64)
    report = lorafold.shrink(bare, tmp_path / "out", hidden=64, config=config)
    assert report.left_out == ("caption_projection.y_embedding",)
    in_folder = widths.loaded(model, tmp_path / "out").state_dict()

    report = lorafold.shrink(bare, tmp_path / "small.safetensors", hidden=64, config=config)
    assert report.config_file == str(tmp_path / "small.config.json")
    assert json.loads((tmp_path / "small.config.json").read_text())["attention_head_dim"] == 16
    plain.assert_same(load_file(tmp_path / "small.safetensors"), in_folder)


def test_a_dry_run_tells_the_sizes_and_writes_nothing(llama, cli, tmp_path):
    arguments = ("shrink", llama, "-o", tmp_path / "out", "--mlp", 40, "--dtype", "bf16")
    planned = json.loads(cli(*arguments, "--dry-run", "--json").out)
    assert not (tmp_path / "out").exists()
    run = cli(*arguments)
    assert "starting point for training" in run.err
    assert f"{planned['parameters']:,}" in run.out
    stored = load_file(tmp_path / "out" / "model.safetensors")
    assert planned["size_bytes"] == sum(t.nbytes for t in stored.values())
    assert planned["parameters_before"] - planned["parameters"] == 2 * 3 * 48 * 40
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dtype"] == "bfloat16"


def test_a_state_dict_stays_tied_in_an_archive(tmp_path):
    model = widths.transformer("gpt2")
    lorafold.shrink(model.state_dict(), tmp_path / "a.pt", hidden=36, config=model.config.to_dict())
    state = torch.load(tmp_path / "a.pt")
    assert state["lm_head.weight"].data_ptr() == state["transformer.wte.weight"].data_ptr()


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"model.layers.0.mystery.weight": torch.ones(48)}, {}, "not know in llama.*mystery"),
        ({"model.norm.weight": torch.ones(48, dtype=torch.int8)}, {}, "is int8"),
        ({"model.norm.weight": torch.full((48,), 6e4).half()}, {}, "overflows float16"),
        ({}, {"intermediate_size": 96}, "is 80x48, but the given config makes it 96x48"),
        ({}, {"num_hidden_layers": 3}, "has 2 blocks"),
        ({}, {"hidden_size": "48"}, "hidden_size should be a whole number"),
        ({}, {"model_type": "mamba"}, "describes a mamba; shrink knows llama"),
        ({}, {"quantization_config": {"quant_method": "awq"}}, "quantised"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tensors, settings, message, tmp_path):
    model = widths.transformer("llama")
    state, config = model.state_dict() | tensors, model.config.to_dict() | settings
    with pytest.raises(LorafoldError, match=message):
        lorafold.shrink(state, tmp_path / "out.safetensors", hidden=24, config=config)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj", "model.norm", "lm_head"])
def test_a_missing_tensor_is_named(name):
    model = widths.transformer("llama", architectures=["LlamaForCausalLM"])
    state = {key: t for key, t in model.state_dict().items() if key != f"{name}.weight"}
    with pytest.raises(MismatchError, match=f"lacks {name.removeprefix('model.')}"):
        lorafold.shrink(state, mlp=9, config=model.config.to_dict())


@given(st.data(), st.sampled_from([7, 50_000, 300_000]))
def test_any_range_of_a_cut_is_that_of_plain_indexing(data, width):
    source = plain.noise(12, width)
    rows = torch.tensor(sorted(data.draw(st.sets(st.integers(0, 11), min_size=1))))
    columns = torch.tensor(sorted(data.draw(st.sets(st.integers(0, 6), min_size=1))))
    factors, stored = 1 + rows.double(), in_memory("x", source)
    expected = source[rows][:, columns] * factors.float()[:, None]
    cut = PrunedTensor(
        stored.dtype,
        expected.shape,
        "x",
        "",
        source=stored,
        picks=(AxisPick(rows, factors), AxisPick(columns)),
    )
    start = data.draw(st.integers(0, cut.count - 1))
    span, step = (
        range(start, data.draw(st.integers(start + 1, cut.count))),
        data.draw(st.integers(1, 9)),
    )
    chunks = [chunk.clone() for chunk in cut.chunks(span, step)]
    assert all(map(torch.equal, chunks, expected.flatten()[start : span.stop].split(step)))
    assert sum(map(len, chunks)) == len(span)
