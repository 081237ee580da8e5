"""Wraps every public function in the checks and notes that all calls share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, wraps
from typing import ParamSpec, TypeVar, cast

from lorafold.call_log import new_call_log
from lorafold.errors import LorafoldError
from lorafold.linalg.isolation import default_torch_settings
from lorafold.operations.idle_options import idle_option_warnings
from lorafold.operations.recording import record_call
from lorafold.operations.reports import Report
from lorafold.publishing.stamps import recording

_Arguments = ParamSpec("_Arguments")
_Report = TypeVar("_Report", bound=Report)


def operation(function: Callable[_Arguments, _Report]) -> Callable[_Arguments, _Report]:
    """Runs a function under torch's default settings, and with a log of the inputs that it reads.

    The call fails if an input changed meanwhile. Its report gains the Hub commits that were read,
    and the warnings about files and about options that had no effect. What it writes gets the
    call's recipe.
    """
    keywords = inspect.getfullargspec(function).kwonlyargs

    @wraps(function)
    def call(*args: _Arguments.args, **options: _Arguments.kwargs) -> _Report:
        given = [_rereadable(value) for value in args]
        named = {name: _rereadable(value) for name, value in options.items()}
        with new_call_log() as log, default_torch_settings():
            log.options = keywords
            try:
                with recording(partial(record_call, function, given, named)):
                    report = cast(Callable[..., _Report], function)(*given, **named)
            except LorafoldError:
                log.require_unchanged()  # a file that is half saved looks damaged
                raise
            log.require_unchanged()
        idle = idle_option_warnings(options, function.__kwdefaults__ or {}, log.effective_options)
        warnings = tuple(dict.fromkeys([*log.warnings, *report.warnings, *idle]))
        return replace(report, warnings=warnings, hub_commits=log.hub_commits)

    return call


def _rereadable(value: object) -> object:
    """Returns an iterator's items as a list, since both the command and its recipe read them."""
    return list(value) if isinstance(value, Iterator) else value
