"""Pictures of reports. Each command's module here has `figure(report)`."""

from importlib import import_module
from pathlib import Path

from lorafold.errors import OutputError, UsageError

_ENDINGS = (".png", ".svg", ".pdf")


def check(path: str | None) -> None:
    """Before the work, so that a slip in the name does not waste it."""
    if path is not None and Path(path).suffix.lower() not in _ENDINGS:
        raise UsageError(f"--plot names a {', '.join(_ENDINGS)} file, not {path!r}")


def draw(command: str, report: object, path: str | None) -> None:
    if path is None:
        return
    import matplotlib

    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):  # names are not TeX
        figure = import_module(f"{__name__}.{command}").figure(report)
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=130)
        except OSError as error:
            raise OutputError(f"cannot write {path}: {error.strerror or error}") from error
