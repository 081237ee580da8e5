"""Adds the keyword `each` to a public function, whose other arguments stay as they are."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import wraps
from typing import Any, Literal, ParamSpec, Protocol, TypeVar, cast, overload

from lorafold.call_log import new_call_log
from lorafold.operations.each.batches import FolderBatch
from lorafold.operations.each.report import EachReport
from lorafold.operations.reports import Report

_Arguments = ParamSpec("_Arguments")
_Report = TypeVar("_Report", bound=Report, covariant=True)


class WithEach(Protocol[_Arguments, _Report]):
    """A function that returns its own report, or with `each=True` that of a whole folder."""

    @overload
    def __call__(self, *args: _Arguments.args, **options: _Arguments.kwargs) -> _Report: ...
    @overload
    def __call__(self, *args: Any, each: Literal[True], **options: Any) -> EachReport: ...
    @overload
    def __call__(self, *args: Any, each: Literal[False], **options: Any) -> _Report: ...
    @overload
    def __call__(self, *args: Any, each: bool, **options: Any) -> _Report | EachReport: ...


def with_each(
    run: Callable[[FolderBatch], EachReport],
) -> Callable[[Callable[_Arguments, _Report]], WithEach[_Arguments, _Report]]:
    """Returns a decorator that adds the keyword `each`, which hands the call over to `run`."""

    def decorate(function: Callable[_Arguments, _Report]) -> WithEach[_Arguments, _Report]:
        signature = inspect.signature(function)

        @wraps(function)
        def call(*args: Any, each: bool = False, **options: Any) -> Report:
            if not each:
                return function(*args, **options)
            bound = signature.bind(*args, **options).arguments
            # Every adapter gets the same options, so the first must not use up an iterator.
            given: dict[str, Any] = {
                n: list(v) if isinstance(v, Iterator) else v for n, v in bound.items()
            }
            folder = given.pop(next(iter(signature.parameters)))
            progress = given.pop("progress", None)
            with new_call_log() as log:
                report = run(FolderBatch(function, folder, given, progress))
            warnings = tuple(dict.fromkeys([*log.warnings, *report.warnings]))
            return replace(report, warnings=warnings, hub_commits=log.hub_commits)

        keyword = inspect.Parameter(
            "each", inspect.Parameter.KEYWORD_ONLY, default=False, annotation="bool"
        )
        parameters = [*signature.parameters.values(), keyword]
        vars(call)["__signature__"] = signature.replace(parameters=parameters)
        return cast("WithEach[_Arguments, _Report]", call)

    return decorate


def writes_each(function: Callable[_Arguments, _Report]) -> WithEach[_Arguments, _Report]:
    """Adds the keyword `each` to a function that makes one adapter from another."""
    from lorafold.operations.each.writing import write_each  # `inspect` starts faster without it

    return with_each(write_each)(function)
