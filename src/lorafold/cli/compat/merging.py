"""What the scripts that merge have in common."""

from typing import Any

import lorafold
from lorafold.cli import merge
from lorafold.cli.progress import progress_bar
from lorafold.cli.terminal import complain, show


def run(
    base: str, adapter: str, output: str, assumed: str, **options: Any
) -> "lorafold.MergeReport":
    """Like the originals, it replaces an existing output."""
    try:
        with progress_bar(quiet=False) as progress:
            report = lorafold.merge(base, adapter, output, force=True, progress=progress, **options)
    except lorafold.LorafoldError as error:
        if " --" in str(error):
            raise type(error)(f"{error} (these are options of `lorafold merge`)") from error
        raise
    show(report, False, merge.lines)
    complain("assumed", assumed)
    return report
