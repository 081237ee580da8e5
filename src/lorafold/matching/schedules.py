"""Works out the scale and the strength of each module, which may depend on its depth."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from operator import itemgetter

from lorafold.adapters.adapter import Adapter, Scale
from lorafold.adapters.curves import Curve, parse_numbers
from lorafold.architectures.core.blocks import Block, BlockOrder
from lorafold.architectures.core.components import ENCODERS
from lorafold.architectures.core.depths import block_names, lbw_list, main_blocks
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.call_log import has_option, took_effect
from lorafold.errors import MismatchError, UsageError
from lorafold.matching.modules import MatchedModule
from lorafold.matching.separation import require_apart
from lorafold.storage.tensors import TensorSpec
from lorafold.wording import counted

OWN_ALPHA = ":alpha="  # how reports name an alpha that was given for one adapter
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
    own_strength: Curve | None = None  # of one adapter, which multiplies `strength`
    alpha_source: str = "--alpha"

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

    def of(self, adapter: Adapter) -> Schedule:
        """Returns the schedule of one adapter, whose own alpha comes before --alpha."""
        own = replace(self, own_strength=adapter.own_strength)
        return (
            replace(own, alpha=adapter.own_alpha, alpha_source=OWN_ALPHA)
            if adapter.own_alpha
            else own
        )

    def strength_at(self, depth: float) -> float:
        """Returns what the curves multiply the strength by at a depth."""
        return self.strength.at(depth) * (self.own_strength.at(depth) if self.own_strength else 1)

    @property
    def varies(self) -> bool:
        """Whether modules at different depths may be treated differently."""
        return bool(self.block_weights) or self._has_curve

    @property
    def _has_curve(self) -> bool:
        return any(
            curve and curve.varies for curve in (self.strength, self.own_strength, self.alpha)
        )

    def counts_adapted_blocks(self, detected: DetectedLayout) -> bool:
        """Says whether, with no base, a block's strength depends on which others are adapted."""
        if self._has_curve or not self.block_weights:
            return self._has_curve
        length, blocks = len(self.block_weights), BlockOrder(block_names(detected).values()).ordered
        is_listed = any(len(own) == length for own in main_blocks(detected, blocks))
        return not is_listed and not lbw_list(length, blocks, detected)

    def warnings(self, adapters: Sequence[Adapter]) -> Iterator[str]:
        """Warns of an alpha that has no effect, or that overrides more than the user may think."""
        scales = {a: [m.scale for m in a.modules if m.scale.divisor] for a in adapters}
        for adapter in (a for a in adapters if a.own_alpha and not scales.pop(a, True)):
            yield f"{OWN_ALPHA} has no effect on {adapter.label}, since no module takes an alpha"
        has_open_alpha = any(s.alpha is None for own in scales.values() for s in own)
        if self.alpha and has_open_alpha and has_option("--alpha"):  # `inspect` only supposes one
            given = {value for _, value in self.alpha.points}
            for adapter, own in scales.items():
                if any(s.alpha is not None and {s.alpha} != given for s in own):
                    yield (
                        f"--alpha also replaces the alpha that {adapter.label} records; to keep "
                        "that, name the adapter that has none as ADAPTER:alpha=N instead"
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
        if self._has_curve:
            took_effect("depth_by")
        detected = detected or DetectedLayout.of(base)
        names = block_names(detected) if detected.is_known else {}
        blocks = BlockOrder(names.values() if names else base)
        weights = self._weights(blocks, detected)
        stored_at = {name: index for index, name in enumerate(base)}
        placed = []
        in_block: dict[Block, tuple[int, float]] = {}  # each block's position and depth
        for number, match in enumerate(matches):
            name = names.get(target := match.targets[0], target)
            if not (block := blocks.of(name)) or not (found := in_block.get(block)):
                found = blocks.position(name), blocks.depth(name)
                in_block |= {block: found} if block else {}
            order = found[0], stored_at.get(target, len(base)), number
            placed.append((order, match, name, block, found[1]))
        placed.sort(key=itemgetter(0))
        layers = dict.fromkeys(_layer(own[1]) for own in placed) if self.by_tensor else {}
        adapted = {name: i for i, name in enumerate(layers)}
        strength_at = cache(self.strength_at)
        for _, match, name, block, depth in placed:
            if self.by_tensor:
                depth = adapted[_layer(match)] / (len(adapted) - 1) if len(adapted) > 1 else 0.5
            scale = match.module.scale
            if self.alpha and scale.divisor is not None:
                if self.alpha_source != OWN_ALPHA:
                    took_effect("alpha")
                scale = replace(scale, source=self.alpha_source, alpha=self.alpha.at(depth))
            if (scale_value := scale.value) is None:
                raise MismatchError(
                    f"{scale.source}; pass the value used in training as --alpha, or for this "
                    "adapter alone as ADAPTER:alpha=N"
                )
            outside = _ENCODERS_OWN if name.startswith(ENCODERS) else None
            total = strength * strength_at(depth) * weights.get(block or outside, 1.0)
            yield ScaledMatch(
                match=match,
                block=block,
                depth=depth,
                scale=scale,
                scale_value=scale_value,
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
            remedy = "; give one number for each block"
            if not detected.is_whole and has_option("--base"):
                remedy = "; pass the model that they are for as --base"
            raise MismatchError(
                f"--block-weights has {counted(len(given), 'number')}{lbw}, but {owner} "
                f"{counted(len(listed), 'block')}{extent}{remedy}"
            )
        return dict(zip(listed, given, strict=True))


def _layer(match: MatchedModule) -> str:
    """Returns the layer that a module changes, so that a bias has the depth of its weight."""
    return match.targets[0].removesuffix(".weight").removesuffix(".bias")
