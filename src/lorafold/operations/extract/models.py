"""Prepares a base and its fine-tune for comparison, under the names that the adapter needs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from lorafold.architectures.core.detection import DetectedLayout
from lorafold.models.configs import changed_settings
from lorafold.models.loading.model_types import loads_as_stored
from lorafold.models.loading.skeleton import NoSkeletonError, Skeleton
from lorafold.models.loading.views import as_loaded
from lorafold.models.model import CONFIG, Model
from lorafold.models.ties import Tie, find_tie
from lorafold.storage.tensors import LazyTensor


@dataclass(frozen=True, kw_only=True)
class ModelPair:
    """A base and its fine-tune, with what is known about how transformers loads them."""

    base: Model
    tuned: Model
    skeleton: Skeleton | None = None
    unchecked: str | None = None  # why the names could not be checked against transformers
    is_plain: bool = False  # transformers is known to load the fine-tune as it is stored
    sources: dict[str, tuple[str, ...]] = field(default_factory=dict)  # stored names, by parameter
    ignored: frozenset[str] = frozenset()  # the base's tensors that transformers does not load
    tie: Tie | None = None  # of the fine-tune, unless the base keeps those tensors apart


def pair_models(base: Model, tuned: Model, is_for_peft: bool) -> ModelPair:
    """Returns the two models under the names that the adapter's loader knows their weights by."""
    is_for_transformers = is_for_peft and not _is_diffusion_model(tuned)
    pair = (
        _as_transformers_loads(base, tuned)
        if is_for_transformers
        else ModelPair(base=base, tuned=tuned)
    )
    return _with_ties(pair)


def _is_diffusion_model(model: Model) -> bool:
    is_named_so = model.is_pipeline or "_class_name" in model.config
    return not model.model_type and bool(is_named_so or DetectedLayout.of(model.weights).name_table)


def _as_transformers_loads(base: Model, tuned: Model) -> ModelPair:
    """Returns the models as transformers loads them, which is how PEFT names their weights."""
    described = tuned if tuned.model_type else replace(tuned, config=base.config)
    if loads_as_stored(described):
        return ModelPair(base=base, tuned=tuned, is_plain=True)
    try:
        skeleton = Skeleton(described)
    except NoSkeletonError as error:
        return ModelPair(base=base, tuned=tuned, unchecked=str(error))
    old, new = (skeleton.layouts(model.weights) for model in (base, tuned))
    used = [{name for layout in own.values() for name in layout.sources} for own in (old, new)]
    if described is not tuned and tuned.weights.keys() - used[1] - base.weights.keys():
        return ModelPair(
            base=base, tuned=tuned, unchecked=f"{tuned.label} has no {CONFIG} that names its class"
        )
    # Under other settings, what the fine-tune's class ignores may be layers that it has lost.
    is_alike = not changed_settings(base.config, described.config)
    return ModelPair(
        base=_with_tensors(base, as_loaded(base.weights, old, skeleton)),
        tuned=_with_tensors(tuned, as_loaded(tuned.weights, new, skeleton)),
        skeleton=skeleton,
        sources={name: layout.sources for name, layout in new.items()},
        ignored=frozenset(base.weights.keys() - used[0] if is_alike else ()),
    )


def _with_ties(models: ModelPair) -> ModelPair:
    """Returns the pair with the fine-tune's tied table listed as often as it has to be compared.

    That is once if the base ties it too, and under each name if the base keeps them apart.
    """
    base, tuned = models.base, models.tuned
    if not (tie := find_tie(tuned, tuned.architecture)):
        return models
    old_tie = find_tie(base, base.architecture)
    shared = old_tie.members(base) if old_tie else []
    twins = tie.members(tuned)[1:]
    weights = {n: t for n, t in tuned.weights.items() if n not in twins or n not in shared}
    apart = [name for name in twins if name in base.weights and name not in shared]
    weights |= {name: replace(tie.embedding, name=name) for name in apart}
    if weights.keys() != tuned.weights.keys():
        tuned = _with_tensors(tuned, weights)
    return replace(models, tuned=tuned, tie=None if apart else tie)


def _with_tensors(model: Model, tensors: dict[str, LazyTensor]) -> Model:
    shard = replace(model.checkpoint.shards[0], tensors=tensors)
    return replace(model, checkpoint=replace(model.checkpoint, shards=(shard,)))
