"""Wraps every public function in the checks and notes that all calls share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import ParamSpec, TypeVar

from lorafold.call_log import new_call_log
from lorafold.errors import LorafoldError
from lorafold.linalg.isolation import default_torch_settings
from lorafold.operations.idle_options import idle_option_warnings
from lorafold.operations.reports import Report

_Arguments = ParamSpec("_Arguments")
_Report = TypeVar("_Report", bound=Report)


def operation(function: Callable[_Arguments, _Report]) -> Callable[_Arguments, _Report]:
    """Runs a function under torch's default settings, and with a log of the inputs that it reads.

    The call fails if an input changed meanwhile. Its report gains the Hub commits that were read,
    and the warnings about files and about options that had no effect.
    """

    @wraps(function)
    def call(*args: _Arguments.args, **options: _Arguments.kwargs) -> _Report:
        with new_call_log() as log, default_torch_settings():
            try:
                report = function(*args, **options)
            except LorafoldError:
                log.require_unchanged()  # a file that is half saved looks damaged
                raise
            log.require_unchanged()
        idle = idle_option_warnings(options, function.__kwdefaults__ or {}, log.effective_options)
        warnings = tuple(dict.fromkeys([*log.warnings, *report.warnings, *idle]))
        return replace(report, warnings=warnings, hub_commits=log.hub_commits)

    return call
