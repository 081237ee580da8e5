"""Turns the sizes that were asked for into an architecture's widths, or names legal ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace

from lorafold.architectures.core.widths import IllegalSizeError, WidthRequest, Widths, WidthTable
from lorafold.errors import UnsupportedError, UsageError
from lorafold.wording import parse_count


def parse_request(hidden: int | None, mlp: int | None, heads: int | None) -> WidthRequest:
    """Checks `--hidden`, `--mlp` and `--heads`, of which at least one must be given."""
    if not (given := _given(WidthRequest(hidden, mlp, heads))):
        raise UsageError("give at least one of --hidden, --mlp and --heads")
    return WidthRequest(**{name: parse_count(size, f"--{name}") for name, size in given.items()})


def legal_widths(width_table: WidthTable, request: WidthRequest) -> Widths:
    """Returns all the widths of the narrowed model.

    Sizes that the architecture does not allow are refused, with the nearest ones that it does.
    """
    try:
        return _checked_widths(width_table, request)
    except IllegalSizeError as error:
        asked = " ".join(f"--{name} {size}" for name, size in _given(request).items())
        nearest = " or ".join(_nearest_legal(width_table, request))
        remedy = f"the nearest legal: {nearest}" if nearest else "try one option at a time"
        raise UnsupportedError(
            f"{asked} is not legal for this {width_table.name}: {error}; {remedy}"
        ) from None


def _given(request: WidthRequest) -> dict[str, int]:
    return {name: size for name, size in asdict(request).items() if size is not None}


def _checked_widths(width_table: WidthTable, request: WidthRequest) -> Widths:
    """Returns the widths for a request, or raises `IllegalSizeError`."""
    for name, size in _given(request).items():
        if size > (limit := getattr(width_table.widths, name)):
            raise IllegalSizeError(f"--{name} cannot grow beyond its present {limit}")
    return width_table.narrowed(request)


def _nearest_legal(width_table: WidthTable, request: WidthRequest) -> Iterator[str]:
    """Yields the nearest legal size below and above each option, while the others stay."""
    for name, asked in _given(request).items():
        limit = getattr(width_table.widths, name)
        for sizes in (range(min(asked - 1, limit), 0, -1), range(asked + 1, limit + 1)):
            for size in sizes:
                try:
                    _checked_widths(width_table, replace(request, **{name: size}))
                except IllegalSizeError:
                    continue
                yield f"--{name} {size}"
                break
