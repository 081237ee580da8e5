"""New codecs, added to the list and to nothing else, against float64."""

import json
import zipfile

import pytest
import torch
from huggingface_hub import save_torch_state_dict

import lorafold
from lorafold.errors import LorafoldError
from lorafold.merging import recipes
from lorafold.quantisation import codecs
from lorafold.quantisation.base import Found, QuantisedWeight
from lorafold.quantisation.slices import Slice, read_slice
from tests.quantisation import toys
from tests.support import plain
from tests.support.models import read_config, read_tensors

SHAPE = (22, 48)
SETTINGS = {"quant_method": "toy"}


@pytest.fixture(autouse=True)
def small_tiles_and_tasks(monkeypatch):
    monkeypatch.setitem(recipes._TILE_ELEMENTS, "cpu", 5 * SHAPE[1])
    monkeypatch.setattr(recipes, "TASK_BYTES", 4 * 10 * SHAPE[1])


@pytest.fixture(params=[toys.OwnKey, toys.Transposed, toys.OneScale], ids=lambda toy: toy.__name__)
def toy(request, monkeypatch):
    monkeypatch.setattr(codecs, "CODECS", (request.param, *codecs.CODECS))
    return request.param


@pytest.fixture
def tensors(toy):
    others = {"a.input_scale": torch.ones(()), "norm.weight": plain.noise(5)}
    return toys.stored(toy, "ab", SHAPE) | others


@pytest.fixture
def base(tensors, tmp_path):
    return plain.save_model(tmp_path / "base", tensors, quantization_config=SETTINGS)


@pytest.fixture
def adapter(tmp_path):
    return plain.save_peft(tmp_path / "adapter", plain.factors(["a"], SHAPE))


def expected(toy, tensors, strength=1):
    weights = {f"{layer}.weight": toys.exact(toy, tensors, layer)[0] for layer in "ab"}
    return plain.merged(weights, plain.factors(["a"], SHAPE), strength * plain.ALPHA / plain.RANK)


def as_bytes(tensors):
    return {
        key: (t.dtype, t.shape, t.flatten().view(torch.uint8).tolist())
        for key, t in tensors.items()
    }


def test_without_its_codec_the_model_is_refused(base, tensors, adapter, monkeypatch):
    monkeypatch.setattr(codecs, "CODECS", codecs.CODECS[1:])
    for source, words in ((base, r"is quantised \(toy\)"), (tensors, r"as [ab]\.\w+ shows")):
        with pytest.raises(LorafoldError, match=words):
            lorafold.merge(source, adapter)


@pytest.mark.parametrize("strength", [0.02, 3])
@pytest.mark.parametrize(("rounding", "limit"), [("nearest", 0.5), ("stochastic", 1)])
def test_a_merge_stays_in_the_format(toy, base, adapter, strength, rounding, limit, tmp_path):
    report = lorafold.merge(base, (adapter, strength), tmp_path / "out", rounding=rounding)
    before, after = read_tensors(base), read_tensors(tmp_path / "out")
    old, new = as_bytes(before), as_bytes(after)
    assert {key: t[:2] for key, t in new.items()} == {key: t[:2] for key, t in old.items()}
    changed = {key for key in old if old[key] != new[key]}
    assert changed and changed <= {f"a.{ending}" for ending in toy.endings} - {"a.g_idx"}
    assert read_config(tmp_path / "out") == read_config(base)
    assert (report.quantisation, report.added, report.retyped) == ("toy", (), ())

    values, steps = toys.exact(toy, after, "a")
    exact, start = expected(toy, before, strength)["a.weight"], toys.exact(toy, before, "a")[0]
    assert ((values - exact).abs() <= limit * steps + 1e-4).all()
    kept = ((values - start) * (exact - start)).sum() / (exact - start).square().sum()
    assert report.rounding.kept == pytest.approx(kept.item(), abs=1e-3)


def test_a_type_decodes_everything_and_drops_what_went_with_it(toy, base, adapter, tmp_path):
    report = lorafold.merge(base, adapter, tmp_path / "out", dtype="float32")
    weights = expected(toy, read_tensors(base)) | {"norm.weight": plain.noise(5)}
    plain.assert_same(read_tensors(tmp_path / "out"), weights)
    assert "quantization_config" not in read_config(tmp_path / "out")
    assert report.added == ()
    assert lorafold.inspect(base).parameters == sum(t.numel() for t in weights.values())


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_a_zero_update_gives_the_same_bytes(base, tensors, rounding, tmp_path):
    untrained = {"a": (torch.zeros(SHAPE[0], 3), plain.noise(3, SHAPE[1]))}
    result = lorafold.merge(base, plain.save_peft(tmp_path / "a", untrained), rounding=rounding)
    assert as_bytes(result.tensors) == as_bytes(tensors)


def test_files_memory_and_archives_get_the_same_bytes(base, tensors, adapter, tmp_path):
    in_memory = as_bytes(lorafold.merge(tensors, adapter).tensors)
    lorafold.merge(base, adapter, tmp_path / "out", workers=3)
    lorafold.merge(base, adapter, archive := tmp_path / "out.pt")
    assert as_bytes(read_tensors(tmp_path / "out")) == as_bytes(torch.load(archive)) == in_memory
    with zipfile.ZipFile(archive) as entries:
        assert entries.testzip() is None


def test_a_decoded_weight_stays_in_the_shard_of_its_codes(toy, tensors, adapter, tmp_path):
    (base := tmp_path / "shards").mkdir()
    save_torch_state_dict(tensors, base, max_shard_size=1100)
    lorafold.merge(base, adapter, tmp_path / "out", dtype="float16")
    old, new = (
        json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        for folder in (base, tmp_path / "out")
    )
    assert new["a.weight"] == old[f"a.{toy.endings[0]}"] != new["b.weight"]


def test_a_pipeline_s_component_stays_in_its_format_or_is_decoded(toy, tensors, tmp_path):
    base = plain.save_model(
        tmp_path / "pipe" / "unet", tensors, quantization_config=SETTINGS
    ).parent
    (base / "model_index.json").write_text(json.dumps({"unet": ["diffusers", "Toy"]}))
    adapter = plain.save_peft(tmp_path / "adapter", plain.factors(["unet.a"], SHAPE))
    lorafold.merge(base, adapter, kept := tmp_path / "kept")
    lorafold.merge(base, adapter, floats := tmp_path / "floats", dtype="float32")
    exact = expected(toy, tensors) | {"norm.weight": plain.noise(5)}
    values, steps = toys.exact(toy, read_tensors(kept / "unet"), "a")
    assert ((values - exact["a.weight"]).abs() <= 0.501 * steps).all()
    plain.assert_same(read_tensors(floats / "unet"), exact)
    assert "quantization_config" in read_config(kept / "unet").keys() - read_config(floats / "unet")


def test_a_replaced_weight_is_packed_too(toy, base, tmp_path):
    pairs, whole = plain.factors(["a"], SHAPE), {"b.weight": 3 * plain.noise(*SHAPE)}
    report = lorafold.merge(
        base, plain.save_peft(tmp_path / "a", pairs, whole, modules_to_save=["b"])
    )
    values, steps = toys.exact(toy, report.tensors, "b")
    assert ((values - whole["b.weight"]).abs() <= 0.501 * steps).all()


def test_an_untied_head_gets_all_the_parts_under_its_own_name(toy, tmp_path):
    table = toys.stored(toy, ["model.embed_tokens"], SHAPE)
    config = {"architectures": ["ToyForCausalLM"], "tie_word_embeddings": True}
    base = plain.save_model(tmp_path / "base", table, **config)
    pairs = plain.factors(["lm_head"], SHAPE)
    result = lorafold.merge(base, plain.save_peft(tmp_path / "a", pairs)).tensors
    assert as_bytes(result).items() >= as_bytes(table).items()
    exact = plain.merged({"lm_head.weight": toys.exact(toy, table, "model.embed_tokens")[0]}, pairs)
    values, steps = toys.exact(toy, result, "lm_head")
    assert ((values - exact["lm_head.weight"]).abs() <= 0.501 * steps).all()


def test_aliases_in_an_archive_each_get_their_scales(toy, adapter, tmp_path):
    own = toys.stored(toy, "a", SHAPE)
    twin = {f"a.conv{key[1:]}": tensor for key, tensor in own.items()}  # as loralib saves them
    torch.save(own | twin, tmp_path / "base.pt")
    lorafold.merge(tmp_path / "base.pt", adapter, tmp_path / "out.pt")
    in_memory = lorafold.merge(tmp_path / "base.pt", adapter).tensors
    assert as_bytes(torch.load(tmp_path / "out.pt")) == as_bytes(in_memory)


@pytest.mark.parametrize("toy", [toys.OwnKey], indirect=True)
def test_a_codec_that_only_decodes_gives_floats_beside_packed_weights(toy, adapter, monkeypatch):
    class Halves(QuantisedWeight):
        def decode(self, rows):
            return read_slice(self.stored_codes, rows) / 2

        @staticmethod
        def find(checkpoint, settings):
            parts = {key: t for key, t in checkpoint.tensors.items() if key == "a.halves"}
            return Found([Halves(name="a.weight", shape=SHAPE, scheme="halves", parts=parts)])

    monkeypatch.setattr(codecs, "CODECS", (Halves, *codecs.CODECS))
    halves, packed = toys.integers(9, *SHAPE, seed=0), toys.stored(toy, "b", SHAPE)
    report = lorafold.merge({"a.halves": halves} | packed, adapter)
    exact = plain.merged({"a.weight": halves / 2}, plain.factors(["a"], SHAPE))
    plain.assert_same(report.tensors, exact | packed, 2**-8)
    assert (report.tensors["a.weight"].dtype, report.quantisation) == (
        torch.bfloat16,
        "halves, toy",
    )


def test_a_lost_update_is_reported_under_the_scheme_s_name(base, adapter):
    assert "the update is small for toy" in lorafold.merge(base, (adapter, 1e-3)).warnings[-1]


def test_a_config_that_the_codec_does_not_claim_is_refused(tensors, adapter, tmp_path):
    base = plain.save_model(tmp_path / "b", tensors, quantization_config={"quant_method": "other"})
    with pytest.raises(LorafoldError, match=r"is quantised \(other\)"):
        lorafold.merge(base, adapter)


def test_a_codec_may_claim_mlx_s_two_settings(toy, tensors, adapter, tmp_path):
    settings = {"group_size": toys.GROUP, "bits": 4}
    base = plain.save_model(
        tmp_path / "b", tensors, quantization=settings, quantization_config=settings
    )
    lorafold.merge(base, adapter, tmp_path / "out", dtype="float32")
    assert not any(map(read_config(tmp_path / "out").get, ("quantization", "quantization_config")))


def test_mlx_without_its_config_is_refused_by_name(adapter, tmp_path):
    tensors = {"a.weight": torch.zeros(22, 6, dtype=torch.uint32)}
    tensors |= {"a.scales": torch.ones(22, 3), "a.biases": torch.ones(22, 3)}
    with pytest.raises(LorafoldError, match=r"is quantised \(MLX"):
        lorafold.merge(plain.save_model(tmp_path / "base", tensors), adapter)


@pytest.mark.parametrize("toy", [toys.Transposed], indirect=True)
def test_a_scale_that_cannot_be_stored_is_an_overflow(base, adapter):
    with pytest.raises(LorafoldError, match=r"a\.weight overflows int4; use --dtype float32"):
        lorafold.merge(base, (adapter, 1e6))


@pytest.mark.parametrize("toy", [toys.OneScale], indirect=True)
@pytest.mark.parametrize(
    ("name", "mistake", "words"),
    [
        ("has_tensor_scale", False, "needs tile_rows or has_tensor_scale"),
        ("pack", lambda _, rows, grid, codes: [Slice(codes.T, rows.start), None], "does not fit"),
        ("pack", lambda _, rows, grid, codes: [Slice(codes.int(), rows.start), None], "does not"),
        ("pack", lambda _, rows, grid, codes: [Slice(codes, rows.start + 1), None], "does not"),
    ],
)
def test_a_codec_s_mistake_writes_nothing(toy, base, adapter, name, mistake, words, monkeypatch):
    monkeypatch.setattr(toy, name, mistake)
    with pytest.raises(ValueError, match=words):
        lorafold.merge(base, adapter, out := base.parent / "out")
    assert not out.exists()
