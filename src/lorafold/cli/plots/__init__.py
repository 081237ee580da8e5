"""Draws reports for `--plot`. The module for each kind of report has a `figure(report)`."""

import os
from importlib import import_module
from pathlib import Path

from lorafold.cli.terminal import failure_after
from lorafold.errors import UsageError

_ENDINGS = (".png", ".svg", ".pdf")


def check(path: str | None) -> None:
    """Refuses a picture's name with an unknown ending, so that no work is wasted on it."""
    if path is not None and Path(path).suffix.lower() not in _ENDINGS:
        raise UsageError(f"--plot names a {', '.join(_ENDINGS)} file, not {path!r}")


def draw(module: str, report: object, path: str | None) -> None:
    """Saves the figure that the named module makes of a report, unless `path` is None."""
    if path is None:
        return
    import matplotlib

    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):  # names are not TeX
        figure = import_module(f"{__name__}.{module}").figure(report)
        try:
            (place := Path(os.path.expanduser(path))).parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(place, dpi=130)
        except OSError as error:
            raise failure_after(report, f"cannot write {path}", error) from error
