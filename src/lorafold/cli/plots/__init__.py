"""Draws reports for `--plot`. The module for each kind of report has a `figure(report)`."""

import os
import warnings
from importlib import import_module
from pathlib import Path

from lorafold.cli.terminal import failure_after, print_notice
from lorafold.errors import UsageError

_ENDINGS = (".png", ".svg", ".pdf")
_MISSING_LETTER = "Glyph "  # how matplotlib's warning of one begins


def check(path: str | None) -> None:
    """Refuses a picture's name with an unknown ending, so that no work is wasted on it."""
    if path is not None and Path(path).suffix.lower() not in _ENDINGS:
        raise UsageError(f"--plot needs a name that ends in .png, .svg or .pdf, not {path!r}")


def draw(module: str, report: object, path: str | None) -> None:
    """Saves the figure that the named module makes of a report, unless `path` is None."""
    if path is None:
        return
    import matplotlib

    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):  # names are not TeX
        figure = import_module(f"{__name__}.{module}").figure(report)
        try:
            (place := Path(os.path.expanduser(path))).parent.mkdir(parents=True, exist_ok=True)
            with warnings.catch_warnings(record=True) as caught:
                warnings.filterwarnings("always", _MISSING_LETTER)
                figure.savefig(place, dpi=130)
        except OSError as error:
            raise failure_after(report, f"cannot write {path}", error) from error
    if any(str(warning.message).startswith(_MISSING_LETTER) for warning in caught):
        print_notice("warning", f"{path} shows boxes in place of some letters that its font lacks")
