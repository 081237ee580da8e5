"""How strongly each module is applied, given its depth in the base."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from lorafold.adapters.adapter import Scale
from lorafold.errors import MismatchError, UsageError
from lorafold.layouts.blocks import Block, Blocks
from lorafold.matching.curves import Curve, numbers
from lorafold.matching.modules import Match
from lorafold.wording import counted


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

    def doses(
        self, matches: Sequence[Match], strength: float, names: Sequence[str]
    ) -> Iterator[Dose]:
        """By rising depth. `names` are the base's weights, and `strength` the adapter's own."""
        blocks = Blocks(names)
        weights = self._weights(blocks)
        stored_at = {name: index for index, name in enumerate(names)}

        def order(match: Match) -> tuple[int, int]:
            return blocks.position(match.targets[0]), stored_at.get(match.targets[0], len(names))

        ordered = sorted(matches, key=order)
        adapted = {name: i for i, name in enumerate(dict.fromkeys(map(_layer, ordered)))}
        for match in ordered:
            if not self.by_tensor:
                depth = blocks.depth(match.targets[0])
            else:
                depth = adapted[_layer(match)] / (len(adapted) - 1) if len(adapted) > 1 else 0.5
            block, scale = blocks.of(match.targets[0]), match.module.scale
            if self.alpha and scale.divisor is not None:
                scale = replace(scale, source="--alpha", alpha=self.alpha.at(depth))
            if scale.value is None:
                raise MismatchError(f"{scale.source}; pass the value used in training as --alpha")
            total = strength * self.strength.at(depth) * weights.get(block, 1.0)
            yield Dose(match, block, depth, scale, scale.value, total)

    def _weights(self, blocks: Blocks) -> dict[Block | None, float]:
        if self.block_weights is None:
            return {}
        if len(self.block_weights) != len(blocks.ordered):
            extent = f", from {blocks.ordered[0]} to {blocks.ordered[-1]}" if blocks.ordered else ""
            raise MismatchError(
                f"--block-weights has {counted(len(self.block_weights), 'number')}, but the base "
                f"has {counted(len(blocks.ordered), 'block')}{extent}"
            )
        return dict(zip(blocks.ordered, self.block_weights, strict=True))


def _layer(match: Match) -> str:
    """A layer's bias has the depth of its weight."""
    return match.targets[0].removesuffix(".weight").removesuffix(".bias")
