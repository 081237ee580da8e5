"""Works out the scale and the strength of each module, which may depend on its depth."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from lorafold.adapters.adapter import Adapter, Scale
from lorafold.architectures.core.blocks import Block, BlockOrder
from lorafold.architectures.core.components import ENCODERS
from lorafold.architectures.core.depths import block_names, lbw_list, main_blocks
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.call_log import took_effect
from lorafold.errors import MismatchError, UsageError
from lorafold.limits import LARGEST_NUMBER
from lorafold.matching.modules import MatchedModule
from lorafold.matching.separation import require_apart
from lorafold.storage.tensors import TensorSpec
from lorafold.wording import counted


@dataclass(frozen=True)
class Curve:
    """A value that varies with depth, along straight lines between some points."""

    points: tuple[tuple[float, float], ...]  # (depth, value), by rising depth

    @staticmethod
    def parse(curve: float | str, option: str) -> Curve:
        """Reads a curve, which `option` names in errors.

        `0.8` is constant, `1..0.5` is linear, and `0:1,0.5:2,1:0` lists points in any order.
        """
        text = str(curve)
        try:
            if ":" in text:
                pairs = [point.split(":") for point in text.split(",")]
                points = sorted(
                    (parse_number(depth), parse_number(value)) for depth, value in pairs
                )
            elif ".." in text and "..." not in text:
                first, last = text.split("..")
                points = [(0.0, parse_number(first)), (1.0, parse_number(last))]
            else:
                points = [(0.0, parse_number(text))]
        except ValueError:
            raise UsageError(
                f"{option} {text!r} is not a curve; write a number (0.8), a line from the first "
                "block to the last (1..0.5), or depth:value points (0:1,0.5:2,1:0)"
            ) from None
        depths = [depth for depth, _ in points]
        if repeated := [depth for depth, after in pairwise(depths) if depth == after]:
            raise UsageError(f"{option} {text!r} gives the depth {repeated[0]:g} twice")
        if depths[0] < 0 or depths[-1] > 1:
            raise UsageError(f"{option} {text!r}: depths run from 0 (first block) to 1 (last)")
        return Curve(tuple(points))

    @property
    def varies(self) -> bool:
        """Whether the value differs between depths."""
        return len({value for _, value in self.points}) > 1

    def at(self, depth: float) -> float:
        """Returns the value at a depth. Beyond the first and the last point, the curve is flat."""
        after = bisect_right(self.points, (depth, math.inf))
        if after in (0, len(self.points)):
            return self.points[max(after - 1, 0)][1]
        (start, low), (stop, high) = self.points[after - 1 : after + 1]
        return low + (high - low) * (depth - start) / (stop - start)


def parse_number(value: object) -> float:
    """Returns a value as a float, and raises ValueError unless it is safely finite in float32."""
    parsed = float(str(value))
    if not abs(parsed) < LARGEST_NUMBER:
        raise ValueError(value)
    return parsed


def parse_numbers(values: str | Iterable[float], option: str) -> tuple[float, ...]:
    """Reads numbers from a sequence, or from text such as `1,0,0.5` or `[1, 0, 0.5]`."""
    try:
        items = values.strip().strip("[]").split(",") if isinstance(values, str) else values
        return tuple(parse_number(int(item) if isinstance(item, bool) else item) for item in items)
    except (ValueError, TypeError):
        raise UsageError(f"{option} is a list of numbers such as 1,0,1, not {values!r}") from None


_ENCODERS_OWN = Block("", -1)  # stands for the weights of text encoders that are in no block


@dataclass(frozen=True, kw_only=True)
class ScaledMatch:
    """A matched module with the scale and strength that it is merged at, given its depth."""

    match: MatchedModule
    block: Block | None
    depth: float
    scale: Scale
    scale_value: float
    strength: float  # the product of the adapter's strength, the curve and the block's weight


@dataclass(frozen=True)
class Schedule:
    """The options that set each module's strength and alpha: curves, and weights of blocks."""

    strength: Curve
    alpha: Curve | None
    by_tensor: bool  # depth counts the adapted layers, and not the blocks
    block_weights: tuple[float, ...] | None

    @staticmethod
    def parse(
        strength: float | str,
        alpha: float | str | None,
        depth_by: str,
        block_weights: str | Iterable[float] | None,
    ) -> Schedule:
        """Reads the values of --strength, --alpha, --depth-by and --block-weights."""
        if depth_by not in ("block", "tensor"):
            raise UsageError(f"--depth-by is block or tensor, not {depth_by!r}")
        return Schedule(
            Curve.parse(strength, "--strength"),
            None if alpha is None else Curve.parse(alpha, "--alpha"),
            depth_by == "tensor",
            None if block_weights is None else parse_numbers(block_weights, "--block-weights"),
        )

    @property
    def varies(self) -> bool:
        """Whether modules at different depths may be treated differently."""
        return bool(self.block_weights) or self._has_curve

    @property
    def _has_curve(self) -> bool:
        curves = filter(None, [self.strength, self.alpha])
        return any(len({value for _, value in curve.points}) > 1 for curve in curves)

    def counts_adapted_blocks(self, detected: DetectedLayout) -> bool:
        """Says whether, with no base, a block's strength depends on which others are adapted."""
        if self._has_curve or not self.block_weights:
            return self._has_curve
        length, blocks = len(self.block_weights), BlockOrder(block_names(detected).values()).ordered
        is_listed = any(len(own) == length for own in main_blocks(detected, blocks))
        return not is_listed and not lbw_list(length, blocks, detected)

    def warnings(self, adapters: Sequence[Adapter]) -> Iterator[str]:
        """Warns where an --alpha that one adapter needs also overrides another adapter's own."""
        scales = {a: [m.scale for m in a.modules if m.scale.divisor] for a in adapters}
        if self.alpha and any(s.alpha is None for own in scales.values() for s in own):
            given = {value for _, value in self.alpha.points}
            for adapter, own in scales.items():
                if any(s.alpha is not None and {s.alpha} != given for s in own):
                    yield (
                        f"--alpha also replaces the alpha that {adapter.label} records; to keep "
                        "that, first convert the adapter that has none, with --alpha"
                    )

    def scaled_matches(
        self,
        matches: Sequence[MatchedModule],
        strength: float,
        base: Mapping[str, TensorSpec],
        detected: DetectedLayout | None = None,
    ) -> Iterator[ScaledMatch]:
        """Yields each module of one adapter with its scale and strength, by rising depth.

        `strength` is the adapter's own, and `detected` the layout of `base` if it is already known.
        """
        require_apart(matches)
        if any(curve and curve.varies for curve in (self.strength, self.alpha)):
            took_effect("depth_by")
        detected = detected or DetectedLayout.of(base)
        names = block_names(detected) if detected.is_known else {}
        blocks = BlockOrder(names.values() if names else base)
        weights = self._weights(blocks, detected)
        stored_at = {name: index for index, name in enumerate(base)}

        def place(match: MatchedModule) -> str:
            return names.get(match.targets[0], match.targets[0])

        def order(match: MatchedModule) -> tuple[int, int]:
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
            yield ScaledMatch(
                match=match,
                block=block,
                depth=depth,
                scale=scale,
                scale_value=scale.value,
                strength=total,
            )

    def _weights(self, blocks: BlockOrder, detected: DetectedLayout) -> dict[Block | None, float]:
        """Returns the factor that --block-weights gives each block.

        A list is for a diffusion model's denoiser, but LBW's first number is for its text encoders.
        """
        if (given := self.block_weights) is None:
            return {}
        encoders = [b for b in blocks.ordered if detected.is_known and b.stack.startswith(ENCODERS)]
        listed = [block for block in blocks.ordered if block not in encoders]
        model, named = lbw_list(len(given), listed, detected) or (None, None)
        if named:
            own = [(block, given[0]) for block in [*encoders, _ENCODERS_OWN]]
            return dict([*own, *zip(named, given[1:], strict=True)])
        fitting = [own for own in main_blocks(detected, listed) if len(own) == len(given)]
        if len(fitting) == 1:
            listed = fitting[0]
        if len(given) != len(listed):
            extent = f", from {listed[0]} to {listed[-1]}" if listed else ""
            lbw = f", as an LBW list for {model} has" if model else ""
            owner = "the base has" if detected.is_whole else "the adapters change"
            remedy = "" if detected.is_whole else "; pass the model that they are for as --base"
            raise MismatchError(
                f"--block-weights has {counted(len(given), 'number')}{lbw}, but {owner} "
                f"{counted(len(listed), 'block')}{extent}{remedy}"
            )
        return dict(zip(listed, given, strict=True))


def _layer(match: MatchedModule) -> str:
    """Returns the layer that a module changes, so that a bias has the depth of its weight."""
    return match.targets[0].removesuffix(".weight").removesuffix(".bias")
