"""Guards against quantised bases whose weights are more than the original's, rounded.

AWQ and SmoothQuant scale each input of a layer, and fold the inverse into the layer before it.
QuaRot and SpinQuant rotate the hidden states. The model computes what it did, but an adapter fits
only the weights that it was trained on.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from lorafold import limits
from lorafold.adapters.adapter import Adapter
from lorafold.architectures.core.architecture import LayerKind
from lorafold.architectures.core.layer_kinds import is_kind
from lorafold.architectures.registry import model_type_named
from lorafold.call_log import offered
from lorafold.errors import UnsupportedError
from lorafold.merging.planning import MergeOptions, MergePlan
from lorafold.models.model import Model
from lorafold.quantisation.awq import AwqWeight
from lorafold.quantisation.base import PackableWeight, QuantisedWeight
from lorafold.quantisation.compressed_tensors import CompressedIntWeight

_MODIFIER = re.compile(rb"\b(AWQ|SmoothQuant|LogarithmicEqualization|SpinQuant|QuIP)Modifier\b")
_IN_NAME = re.compile(r"(?<![a-z])(awq|smoothquant|spinquant|quarot)(?![a-z])", re.IGNORECASE)
_ACTIVATION_SCALES = re.compile(r"\.(act|act_fn|activation_fn|gelu|gelu_impl)\.scales$")


def _remedy() -> str:
    return (
        f"merge into the 16-bit original, where {offered('--quantize int4')} gives a 4-bit result"
    )


def refuse_altered(base: Model, options: MergeOptions) -> None:
    """Refuses to decode a base that is not a plain model once its weights are floats."""
    is_decoded = bool(options.dtype or options.like or options.quantize)
    if is_decoded and (name := next(filter(_ACTIVATION_SCALES.search, base.weights), None)):
        raise UnsupportedError(
            f"{base.label} divides its activations by {name}, which only AWQ models do; leave it "
            f"in its format, or {_remedy()}"
        )
    if model_type_named(base.model_type).uses_conv1d:
        _refuse_turned(base, is_decoded, options.keeps_formats)


def _refuse_turned(base: Model, is_decoded: bool, keeps_formats: bool) -> None:
    """Refuses to decode GPT-2's layers, which quantisers turn from (in, out) into (out, in)."""
    for name, weight in base.weights.items():
        if not isinstance(weight, QuantisedWeight) or base.checkpoint.is_gguf:
            continue
        layer = name.removesuffix(".weight")
        is_turned = is_kind(layer, LayerKind.WIDENING_CONV1D) and weight.shape[0] > weight.shape[-1]
        is_packed = isinstance(weight.in_own_format() if keeps_formats else weight, PackableWeight)
        if is_turned and (is_decoded or not is_packed):
            raise UnsupportedError(
                f"{base.label} holds {name} as {weight.scheme} with its axes swapped, and "
                f"{base.model_type} could not load it as floats; keep its format with "
                f"{offered('--quantize same')} and no other type, or merge into the 16-bit "
                "original"
            )


def refuse_unlisted(plan: MergePlan) -> None:
    """Refuses to add a packed weight that the config would not tell a loader of."""
    for name, recipe in plan.recipes.items():
        if isinstance(recipe.source, CompressedIntWeight) and name not in plan.model.weights:
            raise UnsupportedError(
                f"the adapter unties {name} from {recipe.source.name}, which is "
                f"{recipe.source.scheme}, and the quantisation config has no entry for it; store "
                f"the result as floats with {offered('--dtype')}"
            )


def smoothing_warnings(base: Model, adapters: Sequence[Adapter]) -> Iterator[str]:
    """Warns of each adapter that may have been trained on the other side of such a method."""
    method = _method(base)
    for adapter in adapters:
        trained_on = adapter.training.base or ""
        theirs = _IN_NAME.search(_own_name(trained_on))
        if method and not theirs and not _is_named(base, trained_on):
            source = f"names {trained_on} as its base" if trained_on else "does not name its base"
            yield (
                f"{base.label} was made with {method}, which rescales or rotates the weights, and "
                f"{adapter.label} {source}; the result is wrong unless it was trained on this "
                f"quantised model. Otherwise {_remedy()}"
            )
        elif theirs and not method and not _is_named(base, trained_on):
            yield (
                f"{adapter.label} was trained on {trained_on}, and {theirs[1]} rescales or rotates "
                f"the weights; the result is wrong unless {base.label} holds those weights. "
                f"Otherwise merge into that model, where {offered('--dtype')} gives a 16-bit "
                "result"
            )


def _method(base: Model) -> str | None:
    """Returns the method that altered the base, if its format, recipe or name shows one."""
    if any(isinstance(weight, AwqWeight) for weight in base.weights.values()):
        return "AWQ"
    recipe = base.checkpoint.beside("recipe.yaml") if base.config else None  # llm-compressor's
    if recipe and (found := _MODIFIER.search(recipe.read(limits.CONFIG_BYTES))):
        return found[1].decode()
    named = _IN_NAME.search(_own_name(base.label))
    return named[1] if named else None


def _is_named(base: Model, name: str) -> bool:
    """Says whether a path or Hub name is the base's own.

    A config's `_name_or_path` does not count, since a quantiser leaves the original's there.
    """
    paths = [os.path.realpath(path) for path in base.checkpoint.paths]
    if not name or os.path.exists(name):
        return bool(name) and os.path.realpath(name) in paths
    return _own_name(name) == _own_name(base.label)


def _own_name(location: str) -> str:
    """Returns the last part of a path or Hub name, without a revision."""
    location = re.sub(r"([/\\]snapshots[/\\]\w+|@[\w.-]+)?[/\\]*$", "", location, count=1)
    return re.split(r"[/\\]|--", location)[-1].lower()
