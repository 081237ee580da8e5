"""Gemma, Phi-3 and OLMo, each with the settings in which it differs from Llama turned on."""

import json
import math

import pytest
import torch
import transformers

import lorafold
from lorafold.errors import UnsupportedError
from tests.shrinking.healing.test_healer import QUICK
from tests.shrinking.test_architectures import shrunk
from tests.support import widths
from tests.support.widths import RELATIVES, distance, outputs

ROTATABLE = ("gemma", "phi3", "olmo")
WITH_NORMS_AFTER = tuple(kind for kind in RELATIVES if kind not in ROTATABLE)
SLIDING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
CAPS = {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0}
SETTINGS = {
    "gemma2": {"query_pre_attn_scalar": 5, **SLIDING, **CAPS},
    "gemma3_text": {"query_pre_attn_scalar": 5, "final_logit_softcapping": 2.0, **SLIDING},
    "phi3": {"partial_rotary_factor": 0.5},
    "olmo": {"clip_qkv": 1.0},
    "olmo3": SLIDING,
}


def model_of(kind, auto=None, **settings):
    biases = {} if kind == "phi3" else {"attention_bias": True}
    return widths.transformer(kind, auto, **SETTINGS.get(kind, {}) | biases | settings)


def long_rope():
    factors = {"short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0]}
    scaling = {"rope_scaling": {"type": "longrope", **factors}}
    return model_of("phi3", original_max_position_embeddings=16, **scaling)


def padded(kind, is_leading, tied, hidden):
    """A small model, and one of 48 channels, 6 heads and 80 units that computes the same."""
    stream, units, heads, groups = range(hidden), range(50), range(32), range(16)
    if not is_leading:
        stream, units = [i for i in range(48) if i % 4 or hidden == 48], range(30, 80)
        heads, groups = [*range(16), *range(32, 48)], [*range(8), *range(16, 24)]
    places = {hidden: stream, 50: units, 32: heads, 16: groups}
    places[100] = [*units, *(80 + i for i in units)]
    places[64] = [*heads, *(start + i for start in (48, 72) for i in groups)]

    c, h, is_gemma = math.sqrt(48 / hidden), math.sqrt(6 / 4), kind.startswith("gemma")
    narrow = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 50}
    small = model_of(kind, hidden_size=hidden, tie_word_embeddings=tied, **narrow)
    large = model_of(kind, tie_word_embeddings=tied, rms_norm_eps=0.01 / (1 if is_gemma else c**2))
    # What the large model's tensors are multiplied by, by the first word that fits their names.
    factors = {"layernorm": 1 / c, "model.norm": 1 / c}
    if is_gemma:
        after = {} if kind == "gemma" else {"post_": 1}
        factors = after | factors | {"o_proj": c, "down_proj": c}
    elif kind == "olmo":
        factors = dict.fromkeys(["embed", "o_proj", "down_proj"], 1 / c if tied else c)
        factors |= {"proj.weight": 1 / c, "lm_head": 1 / c}
    elif kind != "phi3":
        factors |= {"q_norm": 1 / h, "k_norm": 1 / h, "q_proj": h / c, "k_proj": h / c}
    with torch.no_grad():
        for name, parameter in large.named_parameters():
            values = small.get_parameter(name)
            if kind == "olmo" and any(word in name for word in ("embed", "o_proj", "down_proj")):
                values -= values.mean(-1 if "embed" in name else 0, keepdim=True)
            index = [torch.tensor(places.get(n, range(n))) for n in values.shape]
            factor = next((f for word, f in factors.items() if word in name), 1)
            one = is_gemma and "norm" in name
            scaled = (values + one) * factor - float(one)
            parameter.fill_(-float(one))[torch.meshgrid(*index, indexing="ij")] = scaled
    return small, large


@pytest.mark.one_case_in(11)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", RELATIVES)
@pytest.mark.parametrize(
    ("method", "refit"),
    [("slice", True), ("activation", True), ("rotate", True), ("rotate", False)],
)
def test_a_padded_model_shrinks_back_to_the_same_outputs(kind, method, refit, tied, text, tmp_path):
    hidden = 48 if method == "rotate" and kind not in ROTATABLE else 36
    small, large = padded(kind, method == "slice", tied, hidden)
    tolerance = 1e-3 if kind == "olmo" and tied else 1e-4  # its epsilon cannot follow
    assert distance(outputs(large), outputs(small)) < tolerance
    result = shrunk(large, tmp_path, method, text, hidden=hidden, mlp=50, heads=4, refit=refit)
    assert distance(outputs(result), outputs(small)) < tolerance
    assert result.config.tie_word_embeddings == tied


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ROTATABLE)
def test_a_rotation_at_full_width_keeps_the_outputs(kind, tied, text, tmp_path):
    model = model_of(kind, tie_word_embeddings=tied)
    result = shrunk(model, tmp_path, "rotate", text, hidden=48)
    assert distance(outputs(result), outputs(model)) < 1e-4
    assert distance(result.model.embed_tokens.weight, model.model.embed_tokens.weight) > 0.5


@pytest.mark.one_case_in(7)
@pytest.mark.parametrize("kind", [*RELATIVES, "longrope"])
def test_perplexity_is_that_of_transformers(kind, text, tmp_path):
    model = long_rope() if kind == "longrope" else model_of(kind)
    source, out = widths.saved(model, tmp_path / "model"), tmp_path / "out"
    report = lorafold.shrink(source, out, hidden=32, heads=4, evaluate=text, dtype="bfloat16")
    tokens = torch.tensor([int(word[1:]) for word in widths.words()[: 16 * 63]]).view(16, 63)
    tokens = torch.nn.functional.pad(tokens, (1, 0), value=1)
    result = type(model).from_pretrained(out, dtype=torch.float32)
    expected = [m(tokens, labels=tokens).loss.exp().item() for m in (model, result)]
    assert [report.perplexity_before, report.perplexity] == pytest.approx(expected, rel=1e-5)


@pytest.mark.one_case_in(7)
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        *((kind, {"hidden": 42}) for kind in ROTATABLE),
        *((kind, sizes) for kind in ("gemma2", "olmo2") for sizes in ({"mlp": 60}, {"heads": 4})),
    ],
    ids=str,
)
def test_the_refit_stays_closest_to_the_original(kind, sizes, text, tmp_path):
    source = widths.saved(model := model_of(kind), tmp_path / "model")

    def loss(**options):
        lorafold.shrink(source, tmp_path / "out", force=True, **sizes, **options)
        return widths.unseen_divergence(model, tmp_path / "out")

    assert loss(calibrate=text) < min(loss(calibrate=text, refit=False), loss())


@pytest.mark.parametrize("method", ["activation", "rotate"])
def test_kept_queries_keep_their_size_under_a_norm_across_heads(method, text, tmp_path):
    model, sizes = model_of("olmo2"), []
    for each in (model, shrunk(model, tmp_path, method, text, heads=3)):
        norm = each.model.layers[0].self_attn.q_norm
        norm.register_forward_hook(lambda _, __, out: sizes.append(out.std().item()))
        outputs(each)
    assert sizes[1] == pytest.approx(sizes[0], rel=0.1)  # the table's factor alone makes it √2


@pytest.mark.slow
@pytest.mark.parametrize("by", ["model", "block"])
@pytest.mark.parametrize("kind", RELATIVES)
def test_healing_comes_closer_on_new_text(kind, by, text, tmp_path):
    source = widths.saved(model := model_of(kind), tmp_path / "model")
    options = {"calibrate": text, "hidden": 36, **QUICK}
    lorafold.shrink(source, tmp_path / "cut", **options)
    report = lorafold.shrink(source, tmp_path / "healed", heal=30, heal_by=by, **options)
    before, after = (widths.unseen_divergence(model, tmp_path / name) for name in ("cut", "healed"))
    assert after < 0.98 * before
    assert report.warnings == ()


@pytest.mark.parametrize("kind", WITH_NORMS_AFTER)
def test_a_stream_with_norms_after_the_sublayers_is_not_rotated(kind, text, tmp_path):
    source = widths.saved(model_of(kind), tmp_path / "model")
    with pytest.raises(UnsupportedError, match=r"cannot be rotated.*use --method activation"):
        lorafold.shrink(source, hidden=36, method="rotate", calibrate=text)
    chosen = [
        lorafold.shrink(source, calibrate=text, dry_run=True, **sizes).method
        for sizes in ({"hidden": 36}, {"mlp": 50})
    ]
    assert chosen == ["activation", "rotate"]


@pytest.mark.parametrize("sizes", [{"hidden": 32}, {"heads": 4}], ids=str)
def test_under_long_rope_the_width_and_the_heads_follow_each_other(sizes, text, tmp_path):
    result = shrunk(long_rope(), tmp_path, "rotate", text, **sizes)
    assert (result.config.hidden_size, result.config.num_attention_heads) == (32, 4)
    assert outputs(result).isfinite().all()


@pytest.mark.parametrize(
    ("kind", "hidden", "nearest"),
    [("longrope", 36, "32 or --hidden 48"), ("gemma2", 40, "36 or --hidden 42"), ("olmo", 1, "2")],
)
def test_an_illegal_size_is_refused_with_the_nearest_legal_ones(kind, hidden, nearest):
    model = long_rope() if kind == "longrope" else model_of(kind)
    with pytest.raises(UnsupportedError, match=f"nearest legal: --hidden {nearest}$"):
        lorafold.shrink(model.state_dict(), config=model.config.to_dict(), hidden=hidden)


def test_a_gemma_is_tied_where_its_config_is_silent(text, tmp_path):
    source = widths.saved(model := model_of("gemma"), tmp_path / "model")
    config = json.loads((source / "config.json").read_text())
    del config["tie_word_embeddings"]
    (source / "config.json").write_text(json.dumps(config))
    lorafold.shrink(source, tmp_path / "out", hidden=48, calibrate=text, evaluate=text)
    assert distance(outputs(widths.loaded(model, tmp_path / "out")), outputs(model)) < 1e-4


def test_a_gemma_that_looks_both_ways_is_an_encoder(text, tmp_path):
    model = model_of("gemma3_text", transformers.AutoModel, use_bidirectional_attention=True)
    source = widths.saved(model, tmp_path / "model")
    with pytest.raises(UnsupportedError, match="predicts the next token"):
        lorafold.shrink(source, mlp=50, evaluate=text)
    healing = lorafold.shrink(source, mlp=50, calibrate=text, heal=10, **QUICK).healing
    assert (healing.by, healing.generated_tokens) == ("block", 0)
    assert healing.loss < healing.loss_before
