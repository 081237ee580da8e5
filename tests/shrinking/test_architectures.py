"""Every architecture loads in its own library, and loses nothing where nothing was there."""

import itertools
import math

import pytest
import torch
import transformers as t

import lorafold
from lorafold.errors import UnsupportedError
from tests.support import widths
from tests.support.widths import LLAMAS, distance, loaded, outputs, saved

SIZES = [{"hidden": 36}, {"mlp": 50}, {"heads": 4}, {"hidden": 24, "mlp": 33, "heads": 3}]
JOBS = [
    *itertools.product([*LLAMAS, "gpt2", "bert", "vit"], ["slice"]),
    *itertools.product(["llama", "qwen3", "gpt2", "bert"], ["activation"]),
    *itertools.product(LLAMAS, ["rotate"]),
]


def shrunk(model, tmp_path, method="slice", text=None, **sizes):
    calibration = {} if method == "slice" else {"calibrate": text, "windows": 8}
    source = saved(model, tmp_path / "model")
    report = lorafold.shrink(source, tmp_path / "out", method=method, **calibration, **sizes)
    result = loaded(model, tmp_path / "out")
    assert report.parameters == sum(p.numel() for p in result.parameters())
    return result


@pytest.mark.one_case_in(13)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize(("kind", "method"), JOBS)
def test_the_result_loads_and_runs(kind, method, sizes, text, tmp_path):
    result = shrunk(widths.transformer(kind), tmp_path, method, text, **sizes)
    assert outputs(result).isfinite().all()
    assert result.config.num_attention_heads == sizes.get("heads", 6)
    assert result.config.hidden_size == sizes.get("hidden", result.config.hidden_size)


@pytest.mark.parametrize(
    ("kind", "auto"),
    [
        ("llama", t.AutoModel),
        ("qwen2", t.AutoModelForSequenceClassification),
        ("gpt2", t.AutoModelForTokenClassification),
        ("bert", t.AutoModelForSequenceClassification),
        ("bert", t.AutoModelForMaskedLM),
        ("vit", t.AutoModel),
    ],
)
def test_other_heads_follow(kind, auto, text, tmp_path):
    model = widths.transformer(kind, auto, pad_token_id=0)
    method = "rotate" if kind in LLAMAS else "slice"
    assert outputs(shrunk(model, tmp_path, method, text, hidden=36)).isfinite().all()


def padded(small, large, places):
    """`large`, computing what `small` does in the places given for each length of an axis."""
    c = math.sqrt(large.config.hidden_size / small.config.hidden_size)
    with torch.no_grad():
        for name, parameter in large.named_parameters():
            values = small.get_parameter(name).clone()
            index = [
                torch.arange(n) if n == wide else torch.tensor(places[n])
                for n, wide in zip(values.shape, parameter.shape, strict=True)
            ]
            is_gain = (
                values.ndim == 1 and name.endswith("weight") and values.shape != parameter.shape
            )
            parameter.zero_()[torch.meshgrid(*index, indexing="ij")] = values / (
                c if is_gain else 1
            )
    return large


@pytest.mark.one_case_in(11)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.parametrize(
    ("method", "refit"),
    [("slice", True), ("activation", True), ("rotate", True), ("rotate", False)],
)
def test_a_zero_padded_llama_keeps_its_outputs(kind, method, refit, tied, text, tmp_path):
    shared = {"tie_word_embeddings": tied, "attention_bias": True}
    narrow = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 50}
    epsilon = 1e-6 if kind == "qwen3" else 0.01  # its heads' norms share it
    small = widths.transformer(kind, hidden_size=36, rms_norm_eps=epsilon, **narrow, **shared)
    places = {36: range(36), 50: range(50), 32: range(32), 16: range(16)}
    if method != "slice":  # which keeps the leading ones
        places = {36: [i for i in range(48) if i % 4], 50: range(30, 80)}
        places |= {32: [*range(16), *range(32, 48)], 16: [*range(8), *range(16, 24)]}
    large = padded(
        small, widths.transformer(kind, rms_norm_eps=epsilon * 36 / 48, **shared), places
    )
    assert distance(outputs(large), outputs(small)) < 1e-5
    result = shrunk(large, tmp_path, method, text, hidden=36, mlp=50, heads=4, refit=refit)
    assert distance(outputs(result), outputs(small)) < 1e-4
    assert result.config.tie_word_embeddings == tied


@pytest.mark.one_case_in(11)
@pytest.mark.parametrize("refit", [False, True])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", LLAMAS)
def test_a_rotation_at_full_width_keeps_the_outputs(kind, tied, refit, text, tmp_path):
    sliding = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    extras = {"attention_bias": True, "mlp_bias": True} if kind == "llama" else sliding
    model = widths.transformer(kind, tie_word_embeddings=tied, **extras)
    result = shrunk(model, tmp_path, "rotate", text, hidden=48, refit=refit)
    assert distance(outputs(result), outputs(model)) < 1e-4
    assert distance(result.model.embed_tokens.weight, model.model.embed_tokens.weight) > 0.5


@pytest.mark.parametrize(
    ("kind", "method"),
    [("gpt2", "slice"), ("gpt2", "activation"), ("vit", "slice"), ("bert", "activation")],
)
def test_a_padded_layer_norm_model_keeps_its_outputs(kind, method, text, tmp_path):
    """A stream of mean zero is the one that empty channels leave alone."""
    auto = t.AutoModelForTokenClassification if kind == "bert" else None
    epsilon = "layer_norm_epsilon" if kind == "gpt2" else "layer_norm_eps"
    small = widths.transformer(kind, auto, hidden_size=36, **{epsilon: 0.01})
    large = widths.transformer(kind, auto, **{epsilon: 0.01 * 36 / 48})
    writers = ("wte", "wpe", "c_proj", "embeddings", "o_proj", "fc2", "output.")
    with torch.no_grad():
        for name, values in small.named_parameters():
            if "LayerNorm.weight" in name:
                values.fill_(1.2)
            elif any(writer in name for writer in writers):
                is_last = kind == "gpt2" or ("embeddings" in name and "projection" not in name)
                values -= values.mean(-1 if is_last else 0, keepdim=True)
    # Heads of 6 channels lie in heads of 8, as does the stream unless it is cut from the front.
    inner = [i for i in range(48) if i % 8 < 6]
    large = padded(small, large, {36: inner, 108: [48 * j + i for j in range(3) for i in inner]})
    with torch.no_grad():
        for name, values in large.named_parameters():
            if "c_attn" in name or "query" in name or "q_proj" in name:
                (values[..., :48] if kind == "gpt2" else values).mul_(math.sqrt(8 / 6))
            if method == "slice":
                for axis in stream_axes(name, values):
                    order = inner + [i for i in range(48) if i not in inner]
                    values.copy_(values.index_select(axis, torch.tensor(order)))
    assert distance(outputs(large), outputs(small)) < 1e-5
    assert (
        distance(outputs(shrunk(large, tmp_path, method, text, hidden=36)), outputs(small)) < 1e-4
    )


def stream_axes(name, values):
    axes = [axis for axis, length in enumerate(values.shape) if length == 48]
    if any(reader in name for reader in ("q_proj", "k_proj", "v_proj")):
        return axes[1:]
    return axes[-1:] if "attn.c_proj" in name else axes[:1]


PIXARTS = {
    "sigma": {},
    "alpha": {"use_additional_conditions": True},
    "no projection": {"caption_channels": None, "cross_attention_dim": 72},
    "gated, affine": {"activation_fn": "geglu", "norm_elementwise_affine": True},
}


@pytest.mark.one_case_in(4)
@pytest.mark.parametrize(
    "sizes", [{"hidden": 60}, {"heads": 2}, {"hidden": 48, "heads": 3, "mlp": 192}]
)
@pytest.mark.parametrize("variant", PIXARTS)
def test_pixart_loads_and_runs(variant, sizes, tmp_path):
    result = shrunk(widths.pixart(**PIXARTS[variant]), tmp_path, dtype="float16", **sizes)
    assert outputs(result).isfinite().all()
    expected = 72 if variant == "no projection" else sizes.get("hidden", 36)
    assert result.config.cross_attention_dim == expected


@pytest.mark.parametrize("variant", PIXARTS)
def test_a_pixart_with_empty_parts_keeps_its_stream(variant, tmp_path):
    model, width = widths.pixart(**PIXARTS[variant]), 60 if variant == "alpha" else 64
    stream = [18 * q + round(i * 72 / width) for q in range(4) for i in range(width // 4)]
    heads = [18 * h + i for h in range(4) for i in range(width // 4)]

    def only(values, kept, centred=False):
        part = values[kept] - centred * values[kept].mean(0)
        values.zero_()[kept] = part

    with torch.no_grad():
        for name, values in model.named_parameters():
            if any(writer in name for writer in ("pos_embed", "to_out", "net.2")):
                only(values, stream, centred=True)
            elif ".to_" in name:
                only(values, heads)
            elif "net.0" in name:
                for half in values.view(-1, 288, *values.shape[1:]):
                    only(half, list(range(4 * width)))
            elif "resolution" in name or "aspect" in name:
                only(values, stream[: width // 3])
            elif "linear_1" in name or "caption" in name:
                only(values, list(range(width)))
            elif "linear_2" in name or ".norm" in name:
                only(values, stream)
            elif "adaln_single.linear" in name or ".scale_shift" in name:
                for index, chunk in enumerate(values.view(6, 72, -1)):
                    if index in (2, 5):  # gates
                        chunk.copy_(chunk[:1].clone())
                    only(chunk, stream)
    result, streams = shrunk(model, tmp_path, hidden=width), []
    table = model.pos_embed.pos_embed
    assert distance(result.pos_embed.pos_embed, table[..., stream]) < 0.1
    for each in (model, result):
        each.pos_embed.pos_embed.zero_()
        each.transformer_blocks[-1].register_forward_hook(lambda _, __, out: streams.append(out))
        outputs(each)
    assert distance(streams[1], streams[0][..., stream]) < 1e-5


@pytest.mark.parametrize(
    ("kind", "sizes", "nearest"),
    [
        ("llama", {"hidden": 40}, "--hidden 36 or --hidden 42$"),
        ("llama", {"heads": 5}, "--heads 4 or --heads 6$"),
        ("mistral", {"mlp": 81}, "--mlp 80$"),
        ("gpt2", {"hidden": 44}, "--hidden 42 or --hidden 48$"),
        ("bert", {"hidden": 36, "heads": 3}, "--hidden 24 or --heads 6$"),
        ("pixart", {"hidden": 64}, "--hidden 60 or --hidden 72$"),
        ("pixart", {"hidden": 60, "mlp": 100}, "--mlp 240$"),
    ],
)
def test_an_illegal_size_is_refused_with_the_nearest_legal_ones(kind, sizes, nearest):
    model = widths.pixart(**PIXARTS["alpha"]) if kind == "pixart" else widths.transformer(kind)
    config = {**model.config, "_class_name": type(model).__name__} if kind == "pixart" else None
    with pytest.raises(UnsupportedError, match=f"nearest legal: {nearest}"):
        lorafold.shrink(model.state_dict(), config=config or model.config.to_dict(), **sizes)
