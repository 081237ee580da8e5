"""Drops an adapter's saved embeddings and heads, or turns them into low-rank updates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from lorafold.adapters.adapter import Adapter, Module, Orientation, Replacement, Scale
from lorafold.adapters.editing import is_in_own_file, with_tensors, without_parts
from lorafold.adapters.files import PEFT_PREFIX
from lorafold.adapters.weight_updates import common_dtype
from lorafold.architectures.core.layer_kinds import is_token_embedding
from lorafold.call_log import call_log
from lorafold.deferred import torch
from lorafold.dialects.peft.resizing import ADDED
from lorafold.dialects.trimming import trimmed
from lorafold.errors import MismatchError, UnsupportedError, UsageError
from lorafold.matching.adapters import match_adapters
from lorafold.matching.selection import Selection
from lorafold.merging.applying import apply_replacements, base_recipes
from lorafold.merging.exact import ExactWeight
from lorafold.methods.views import transposed
from lorafold.models.heads import LABEL_LAYER
from lorafold.models.model import Model
from lorafold.resizing.outcomes import ResizedModule
from lorafold.resizing.table_changes import TableChange, is_table
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.tensors import LazyTensor, MetaTensor
from lorafold.wording import counted, size_text, some

NEEDS_BASE = (
    "--tables reduce stores a saved embedding or head as its change from the base; pass the base "
    "as --base"
)
_HEAD = "lm_head.weight"
_LARGE_ERROR = 0.1
_USUAL_RANK = 16


@dataclass(frozen=True, kw_only=True)
class SavedTable:
    """What became of one table that an adapter had saved whole."""

    name: str
    outcome: str  # "dropped", since it equals the base's; "reduced"; or "kept"
    size_before_bytes: int  # 0 for a head that was only tied to a saved embedding
    rank: int | None = None
    error: float | None = None  # relative to the table's whole change from the base's


def highest_rank(adapter: Adapter) -> int:
    """Returns the highest rank among an adapter's factors, or a usual one if it has none."""
    return max((m.rank or 1 for m in adapter.modules if m.has_factors), default=_USUAL_RANK)


@dataclass
class TableSettler:
    """The steps of `--tables`, with a record of what they did."""

    mode: str
    _outcomes: dict[str, SavedTable] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.mode not in ("auto", "keep", "reduce"):
            raise UsageError(f"--tables is auto, keep or reduce, not {self.mode!r}")

    def wants_base(self, adapter: Adapter) -> bool:
        """Says whether the adapter has tables that are to be compared with the base's."""
        return self._applies_to(adapter) and any(map(is_table, adapter.replacements))

    def _applies_to(self, adapter: Adapter) -> bool:
        """Other trainers than PEFT may build the model from these tensors, and not from a base."""
        return self.mode != "keep" and adapter.dialect == "peft"

    def needs_base(self, adapter: Adapter) -> bool:
        """Says whether what was asked for cannot be done without the base."""
        return self.mode == "reduce" and self.wants_base(adapter)

    def without_unchanged(
        self, adapter: Adapter, base: Model | None, any_tensor: bool = False
    ) -> Adapter:
        """Drops the tables, or with `any_tensor` all whole tensors, that equal the base's."""
        candidates = [
            own
            for own in adapter.replacements
            if is_in_own_file(own, adapter) and not own.frozen
            if is_table(own) or (any_tensor and not LABEL_LAYER.fullmatch(own.parameter))
        ]
        if not self._applies_to(adapter) or not candidates or not base:
            return adapter
        try:
            comparison = _TableComparison(adapter, base, candidates)
        except MismatchError as error:
            call_log().warnings.append(
                f"the tensors that {adapter.label} saved whole are kept, since they could not be "
                f"compared with the base: {error}"
            )
            return adapter
        if not (unchanged := comparison.unchanged()):
            return adapter
        self._note(unchanged, "dropped")
        return trimmed(adapter, without_parts(adapter, replacements=unchanged))

    def reduced(self, adapter: Adapter, base: Model | None, limit: int | None) -> Adapter:
        """Under `--tables reduce`, gives each table of a PEFT adapter a module in its place.

        Their factors are computed with the others, at no more than a rank of `limit`, if any.
        """
        tables = [r for r in adapter.replacements if is_table(r) and is_in_own_file(r, adapter)]
        if self.mode != "reduce" or not tables:
            return adapter
        _require_plain_peft(adapter)
        if not base:
            raise UnsupportedError(f"{adapter.label}: {NEEDS_BASE}")
        comparison, after = _TableComparison(adapter, base, tables), adapter
        for targets in comparison.groups():
            own = [table for table in tables if comparison.targets.get(table) in targets]
            if obstacle := next(filter(None, map(comparison.obstacle, targets)), None):
                call_log().warnings.append(f"{obstacle}, so it stays whole")
                continue
            modules = [comparison.as_module(target, limit) for target in targets]
            names = {module.parameter for module in modules}
            after = without_parts(after, [m for m in after.modules if m.parameter in names], own)
            after = with_tensors(after, {t.name: t for m in modules for t in m.tensors.values()})
            after = replace(after, modules=(*after.modules, *modules))
            self._note(own, "reduced")
            for name in sorted(names - self._outcomes.keys()):
                self._outcomes[name] = SavedTable(name=name, outcome="reduced", size_before_bytes=0)
        if after is adapter:
            return adapter
        return trimmed(adapter, replace(after, training=replace(after.training, keeps_ties=False)))

    def outcomes(
        self, adapter: Adapter, modules: Sequence[ResizedModule], has_base: bool
    ) -> tuple[SavedTable, ...]:
        """Returns the report's entries for a written adapter, and logs any warnings."""
        kept = [own for own in adapter.replacements if is_table(own)]
        kept = kept if adapter.dialect == "peft" else []
        self._note(kept, "kept")
        if self.mode == "reduce" and not self._outcomes:
            call_log().warnings.append(
                "--tables has no effect, since the adapter saved no embedding or head"
            )
        if self.mode != "keep" and not has_base and (whole := [r for r in kept if r.rows is None]):
            size = size_text(sum(own.tensor.size_bytes for own in whole))
            call_log().warnings.append(
                f"{size} of the result are saved embeddings or heads "
                f"({some([r.parameter for r in whole])}); with --base, those that equal the base's "
                "are dropped"
            )
        written = {f"{module.name}.weight": module for module in modules}
        tables = tuple(
            replace(own, rank=written[name].rank, error=written[name].error)
            if own.outcome == "reduced"
            else own
            for name, own in self._outcomes.items()
        )
        if lossy := [own for own in tables if (own.error or 0) > _LARGE_ERROR]:
            call_log().warnings.append(
                f"the low-rank form of {some([own.name for own in lossy])} has an error of up to "
                f"{max(own.error or 0 for own in lossy):.0%} of the trained change; a higher "
                "--rank lowers it, and --evaluate shows whether it matters"
            )
        return tables

    def _note(self, replacements: Sequence[Replacement], outcome: str) -> None:
        for name in dict.fromkeys(own.parameter for own in replacements):
            size = sum(own.tensor.size_bytes for own in replacements if own.parameter == name)
            self._outcomes[name] = SavedTable(name=name, outcome=outcome, size_before_bytes=size)


def _require_plain_peft(adapter: Adapter) -> None:
    """Refuses an adapter whose config cannot describe one more plain LoRA module."""
    fields = adapter.plan_resized(adapter, {}, False).config
    if adapter.dialect != "peft" or fields is None:
        raise UnsupportedError(
            f"{adapter.label}: --tables reduce needs a PEFT adapter with its config; first write "
            "one with `lorafold convert --to peft`"
        )
    for module in adapter.modules:
        if (
            module.dora
            or module.is_of_other_method
            or (module.needs_base and module.is_token_table)
        ):
            raise UnsupportedError(
                f"{adapter.label} is {module.kind}, beside which a saved embedding or head cannot "
                "become plain LoRA; use `lorafold convert --to peft --rank N --tables reduce`"
            )
        if "bias" in module.tensors:
            raise UnsupportedError(
                f"{adapter.label} sets lora_bias, under which PEFT cannot adapt an embedding or a "
                "head; leave out --tables reduce, or the biases with --skip '\\.bias$'"
            )


class _TableComparison:
    """The base's weights before and after some of an adapter's whole tensors are applied."""

    def __init__(self, adapter: Adapter, base: Model, replacements: Sequence[Replacement]) -> None:
        alone = replace(adapter, modules=(), replacements=tuple(replacements))
        (matched,), tie = match_adapters(base, [alone], Selection())
        self._adapter, self._tied = adapter, tie.members(base) if tie else []
        self._old, self._new = base_recipes(base, tie), base_recipes(base, tie)
        apply_replacements(self._new, [matched], base, self._tied)
        self.targets = {
            own.replacement: own.target
            for own in matched.replacements
            if own.target in self._old and (not own.placement or own.replacement.rows is not None)
        }
        self._names = {target: own.parameter for own, target in self.targets.items()}

    def unchanged(self) -> list[Replacement]:
        """Returns the tensors without which the adapter does just the same."""
        differing = {target for target in self._names if self._differs(target)}
        # A change of the tied table itself reaches each of its names that has no copy of its own.
        if any(r.in_place and t in differing and t in self._tied for r, t in self.targets.items()):
            differing.update(self._tied)
        return [own for own, target in self.targets.items() if target not in differing]

    def groups(self) -> Iterator[list[str]]:
        """Yields the base's names for the changed tables. Tied ones come together."""
        has_head = (self._adapter.training.task or "_LM").endswith("_LM")
        tied = [
            name for name in self._tied if name in self._names or (has_head and self._differs(name))
        ]
        yield from [tied] if tied else []
        yield from ([name] for name in self._names if name not in self._tied)

    def obstacle(self, target: str) -> str | None:
        """Returns the reason why no update of the base's table can stand for the saved one."""
        name = self._names.get(target)
        added = self._new[target].spec.shape[0] - self._old[target].spec.shape[0]
        if added > 0:
            return (
                f"{name or target} has {counted(added, 'row')} more than the base's, which no "
                "low-rank update can add"
            )
        if not name and target != _HEAD:
            return (
                f"a saved embedding or head is tied to {target}, whose name in PEFT the files do "
                "not show"
            )
        return None

    def as_module(self, target: str, limit: int | None) -> Module:
        """Returns a module whose update is the table's whole change, with placeholder factors."""
        parameter, recipe = self._names.get(target, target), self._new[target]
        name, old = parameter.removesuffix(".weight"), self._old[target].source
        adapted = next((m for m in self._adapter.modules if m.parameter == parameter), None)
        is_embedding = is_token_embedding(parameter)
        if (missing := old.shape[0] - recipe.spec.shape[0]) > 0:
            call_log().warnings.append(
                f"{parameter} lacks the base's last {counted(missing, 'row')}; the result leaves "
                "them as they are, and is for the base without resizing"
            )
        rank = min(old.shape)
        if not recipe.is_replaced or _is_same(recipe.source, old):
            tokens = sum(len(run.target) for e in recipe.overwrites for run in e.placement.rows)
            rank = max(1, min(rank, tokens + ((adapted.rank or 0) if adapted else 0)))
        scale, own = _usual_scale(self._adapter), adapted.update if adapted else None
        update = TableChange(
            new=ExactWeight.of(target, recipe),
            old=old,
            update=transposed(own) if own and is_embedding else own,
            update_scale=adapted.scale.known if adapted else 0.0,
            scale=scale,
            is_embedding=is_embedding,
            true_rank=rank,
            highest_rank=min(rank, limit or rank),
        )
        return Module(
            name,
            parameter,
            update,
            Scale(ADDED, scale * rank, rank),
            tensors=dict(self._placeholders(name, update)),
            orientation=Orientation.TRANSPOSED if is_embedding else Orientation.BY_LAYER,
        )

    def _placeholders(self, name: str, update: TableChange) -> Iterable[tuple[str, LazyTensor]]:
        factors = [m.tensors["up"].dtype for m in self._adapter.modules if m.has_factors]
        dtype, (outs, ins) = common_dtype(factors or [FLOAT32]), update.shape
        for role, letter, shape in (("down", "A", (1, ins)), ("up", "B", (outs, 1))):
            ending = f"embedding_{letter}" if update.is_embedding else f"{letter}.weight"
            key = f"{PEFT_PREFIX}{name}.lora_{ending}"
            yield role, MetaTensor(dtype, shape, key, self._adapter.label)

    def _differs(self, target: str) -> bool:
        new, old = ExactWeight.of(target, self._new[target]), self._old[target].source
        return new.shape != old.shape or not _is_same(new, old)


def _is_same(saved: LazyTensor, old: LazyTensor) -> bool:
    """Says whether a tensor is the base's first rows, or those as its own type rounds them."""
    elements = range(saved.count)
    return saved.identity == old.identity or all(
        torch.equal(ours, theirs.to(ours.dtype))
        for ours, theirs in zip(saved.chunks(elements), old.chunks(elements), strict=True)
    )


def _usual_scale(adapter: Adapter) -> float:
    """Returns the scale that the config gives most modules, so that a table needs no pattern."""
    fields = adapter.plan_resized(
        adapter, {m: m.rank or 1 for m in adapter.modules if m.has_factors}, False
    ).config
    return float((fields and fields.get("lora_alpha", 0) / (fields.get("r") or 1)) or 1)
