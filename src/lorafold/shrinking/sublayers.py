"""Runs the parts of one attention or MLP separately, so that each can be narrowed and refitted."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from lorafold.architectures.core.widths import KeptIndices, Sublayer, WidthTable
from lorafold.calibration.network import watching
from lorafold.deferred import torch


def inverse_rms(values: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Returns 1 / √(mean(x²) + ε) for each token x, with a last axis of length 1."""
    return values.square().mean(-1, keepdim=True).add_(max(epsilon, 1e-30)).rsqrt_()


def normalised(values: torch.Tensor, epsilon: float, subtracts_mean: bool) -> torch.Tensor:
    """Returns what a norm without gains makes of each token."""
    centred = values - values.mean(-1, keepdim=True) if subtracts_mean else values
    return centred * inverse_rms(centred, epsilon)


def gains_of(norm: Any, width_table: WidthTable) -> torch.Tensor | None:
    """Returns what a norm multiplies its channels by, or None if it has no weight."""
    weight: torch.Tensor | None = getattr(norm, "weight", None)
    return None if weight is None else weight + width_table.GAIN_OFFSET


class LoadedSublayer:
    """A sublayer of a block whose weights are loaded. Its units are the inputs of its writer."""

    def __init__(self, block: Any, sublayer: Sublayer, width_table: WidthTable) -> None:
        self.names, self._width_table = sublayer, width_table
        self._module = block.get_submodule(sublayer.module)
        self.writer = self._module.get_submodule(sublayer.writer)
        self.gains, self.gains_after = (
            gains_of(block.get_submodule(name), width_table) if name else None
            for name in (sublayer.norm, sublayer.norm_after)
        )
        # For each norm across heads, the usual size of its kept channels relative to all of them.
        self._kept_sizes: dict[str, float] = {}

    def inputs(self, stream: torch.Tensor, normalised_stream: torch.Tensor) -> torch.Tensor:
        """Returns what the readers are given for a stream in the original's basis."""
        if not self.names.norm:
            return stream
        return normalised_stream if self.gains is None else normalised_stream * self.gains

    def units(self, inputs: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        """Runs the sublayer up to its writer. `options` are those of the block's call."""
        module, is_attention = self._module, self.names.role == "H"
        setattr(module, self.names.writer, torch.nn.Identity())
        values: torch.Tensor = module(inputs, **options)[0] if is_attention else module(inputs)
        setattr(module, self.names.writer, self.writer)
        return values

    def added(self, outputs: torch.Tensor) -> torch.Tensor:
        """Returns what the stream gains from the writer's outputs."""
        if self.gains_after is None:
            return outputs
        return outputs * inverse_rms(outputs, self._width_table.epsilon) * self.gains_after

    def units_without_other_heads(
        self, kept: Mapping[str, KeptIndices], calls: list[tuple[torch.Tensor, dict[str, Any]]]
    ) -> Iterator[torch.Tensor]:
        """Yields the units of each call, as they are if the norms across heads see only the kept.

        Such a norm then has another divisor. Its gains make up for the usual ratio between the two,
        which is measured here on the same calls.
        """
        for name, reader in self.names.norms_across_heads.items():
            rows, layer = self._kept_rows(reader, kept), self._module.get_submodule(reader)
            squares = (layer(inputs).square() for inputs, _ in calls)
            ratios = [(s[..., rows].mean(-1) / s.mean(-1)).sqrt().flatten() for s in squares]
            size = torch.cat(ratios).nanmean().item()
            self._kept_sizes[name] = size if size > 0 else 1.0

        def overwrite(name: str, inputs: torch.Tensor, outputs: torch.Tensor) -> None:
            seen = inputs[..., self._kept_rows(self.names.norms_across_heads[name], kept)]
            scales = inverse_rms(seen / self._kept_sizes[name], self._width_table.epsilon)
            outputs.copy_(inputs * scales * self._gains_across_heads(name))

        with watching({n: self._module.get_submodule(n) for n in self._kept_sizes}, overwrite):
            yield from (self.units(*call) for call in calls)

    def narrowed_readers(
        self, kept: Mapping[str, KeptIndices], reading: torch.Tensor | None
    ) -> dict[str, torch.Tensor]:
        """Returns the readers' tensors and the norms' across heads, by their names in the module.

        They lose the rows of the dropped units, and the readers' weights are multiplied by
        `reading`: (old hidden, new hidden).
        """
        results = {}
        for reader in self.names.readers:
            for kind, values in self._module.get_submodule(reader).named_parameters():
                rows = values[self._kept_rows(reader, kept)] if kept else values
                is_rotated = reading is not None and kind == "weight"
                results[f"{reader}.{kind}"] = rows @ reading if is_rotated else rows
        for name, size in self._kept_sizes.items():
            reader = self.names.norms_across_heads[name]
            results |= {n: v / size for n, v in results.items() if n.startswith(f"{reader}.")}
            gains = self._gains_across_heads(name)[self._kept_rows(reader, kept)] * size
            results[f"{name}.weight"] = gains - self._width_table.GAIN_OFFSET
        return results

    def cut_copy(
        self, kept: Mapping[str, KeptIndices], weight: torch.Tensor, bias: torch.Tensor | None
    ) -> Any:
        """Returns a copy of an MLP with only the kept units, whose writer has those tensors."""
        module, writer = copy.deepcopy(self._module), self.names.writer
        tensors = self.narrowed_readers(kept, None) | {f"{writer}.weight": weight}
        for name, values in (tensors | ({} if bias is None else {f"{writer}.bias": bias})).items():
            module.get_parameter(name).data = values.contiguous()
        return module

    def take_readers_of(self, cut: Any, kept: Mapping[str, KeptIndices]) -> None:
        """Gives the kept units the readers' rows that they have in a `cut_copy`."""
        for reader in self.names.readers:
            for kind, values in self._module.get_submodule(reader).named_parameters():
                values.data = values.data.clone()  # it may be a part of the caller's state dict
                values.data[self._kept_rows(reader, kept)] = cut.get_parameter(f"{reader}.{kind}")

    def _kept_rows(self, reader: str, kept: Mapping[str, KeptIndices]) -> list[int]:
        rows: list[int] = []
        start = 0
        for role in self.names.readers[reader].split("+"):
            rows += [start + position for position in kept[role].positions]
            start += kept[role].size
        return rows

    def _gains_across_heads(self, name: str) -> torch.Tensor:
        gains = gains_of(self._module.get_submodule(name), self._width_table)
        assert gains is not None
        return gains
