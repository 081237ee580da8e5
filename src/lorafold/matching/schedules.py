"""How strongly each module is applied, given its depth in the base."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from lorafold.adapters.adapter import Adapter, Scale
from lorafold.call_log import took_effect
from lorafold.errors import MismatchError, UsageError
from lorafold.layouts.blocks import Block, Blocks
from lorafold.layouts.diffusion.components import ENCODERS
from lorafold.layouts.diffusion.depths import block_names, lbw_blocks, main_blocks
from lorafold.layouts.diffusion.families import Survey
from lorafold.matching.curves import Curve, numbers
from lorafold.matching.modules import Match
from lorafold.matching.separation import require_apart
from lorafold.storage.tensors import Spec
from lorafold.wording import counted

_ENCODERS_OWN = Block("", -1)  # stands for the weights of text encoders that are in no block


@dataclass(frozen=True)
class Dose:
    match: Match
    block: Block | None
    depth: float
    scale: Scale
    scale_value: float
    strength: float


@dataclass(frozen=True)
class Schedule:
    strength: Curve
    alpha: Curve | None
    by_tensor: bool
    block_weights: tuple[float, ...] | None

    @staticmethod
    def parse(
        strength: float | str,
        alpha: float | str | None,
        depth_by: str,
        block_weights: str | Iterable[float] | None,
    ) -> Schedule:
        if depth_by not in ("block", "tensor"):
            raise UsageError(f"--depth-by is block or tensor, not {depth_by!r}")
        return Schedule(
            Curve.parse(strength, "--strength"),
            None if alpha is None else Curve.parse(alpha, "--alpha"),
            depth_by == "tensor",
            None if block_weights is None else numbers(block_weights, "--block-weights"),
        )

    @property
    def varies(self) -> bool:
        return bool(self.block_weights) or self._has_curve

    @property
    def _has_curve(self) -> bool:
        curves = filter(None, [self.strength, self.alpha])
        return any(len({value for _, value in curve.points}) > 1 for curve in curves)

    def counts_adapted_blocks(self, survey: Survey) -> bool:
        """Says whether, with no base, a block's strength depends on which others are adapted."""
        if self._has_curve or not self.block_weights:
            return self._has_curve
        length, blocks = len(self.block_weights), Blocks(block_names(survey).values()).ordered
        is_listed = any(len(own) == length for own in main_blocks(survey, blocks))
        return not is_listed and not lbw_blocks(length, blocks, survey)

    def warnings(self, adapters: Sequence[Adapter]) -> Iterator[str]:
        """An alpha that one adapter needs also goes to the others."""
        scales = {a: [m.scale for m in a.modules if m.scale.divisor] for a in adapters}
        if self.alpha and any(s.alpha is None for own in scales.values() for s in own):
            given = {value for _, value in self.alpha.points}
            for adapter, own in scales.items():
                if any(s.alpha is not None and {s.alpha} != given for s in own):
                    yield (
                        f"--alpha also replaces the alpha that {adapter.label} records; to keep "
                        "that, first convert the adapter that has none, with --alpha"
                    )

    def doses(
        self,
        matches: Sequence[Match],
        strength: float,
        base: Mapping[str, Spec],
        survey: Survey | None = None,
    ) -> Iterator[Dose]:
        """By rising depth. `strength` is the adapter's own, and `survey` that of `base`."""
        require_apart(matches)
        if any(curve and curve.varies for curve in (self.strength, self.alpha)):
            took_effect("depth_by")
        survey = survey or Survey.of(base)
        names = block_names(survey) if survey.is_known else {}
        blocks = Blocks(names.values() if names else base)
        weights = self._weights(blocks, survey)
        stored_at = {name: index for index, name in enumerate(base)}

        def place(match: Match) -> str:
            return names.get(match.targets[0], match.targets[0])

        def order(match: Match) -> tuple[int, int]:
            return blocks.position(place(match)), stored_at.get(match.targets[0], len(base))

        ordered = sorted(matches, key=order)
        adapted = {name: i for i, name in enumerate(dict.fromkeys(map(_layer, ordered)))}
        for match in ordered:
            if not self.by_tensor:
                depth = blocks.depth(place(match))
            else:
                depth = adapted[_layer(match)] / (len(adapted) - 1) if len(adapted) > 1 else 0.5
            block, scale = blocks.of(place(match)), match.module.scale
            if self.alpha and scale.divisor is not None:
                took_effect("alpha")
                scale = replace(scale, source="--alpha", alpha=self.alpha.at(depth))
            if scale.value is None:
                raise MismatchError(f"{scale.source}; pass the value used in training as --alpha")
            outside = _ENCODERS_OWN if place(match).startswith(ENCODERS) else None
            total = strength * self.strength.at(depth) * weights.get(block or outside, 1.0)
            yield Dose(match, block, depth, scale, scale.value, total)

    def _weights(self, blocks: Blocks, survey: Survey) -> dict[Block | None, float]:
        """A list is for a diffusion model's denoiser, but LBW's first number for its encoders."""
        if (given := self.block_weights) is None:
            return {}
        encoders = [b for b in blocks.ordered if survey.is_known and b.stack.startswith(ENCODERS)]
        listed = [block for block in blocks.ordered if block not in encoders]
        model, named = lbw_blocks(len(given), listed, survey) or (None, None)
        if named:
            own = [(block, given[0]) for block in [*encoders, _ENCODERS_OWN]]
            return dict([*own, *zip(named, given[1:], strict=True)])
        fitting = [own for own in main_blocks(survey, listed) if len(own) == len(given)]
        if len(fitting) == 1:
            listed = fitting[0]
        if len(given) != len(listed):
            extent = f", from {listed[0]} to {listed[-1]}" if listed else ""
            lbw = f", as an LBW list for {model} has" if model else ""
            owner = "the base has" if survey.is_whole else "the adapters change"
            remedy = "" if survey.is_whole else "; pass the model that they are for as --base"
            raise MismatchError(
                f"--block-weights has {counted(len(given), 'number')}{lbw}, but {owner} "
                f"{counted(len(listed), 'block')}{extent}{remedy}"
            )
        return dict(zip(listed, given, strict=True))


def _layer(match: Match) -> str:
    """A layer's bias has the depth of its weight."""
    return match.targets[0].removesuffix(".weight").removesuffix(".bias")
