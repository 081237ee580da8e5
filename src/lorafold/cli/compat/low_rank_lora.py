"""Lowers the rank of an adapter on the Hub by random projection. An existing output is replaced."""

import lorafold
from lorafold.cli import resize
from lorafold.cli.compat import Parser
from lorafold.cli.progress import progress_bar
from lorafold.cli.terminal import show

_HELP = """
Lower the rank of an adapter on the Hub by random projection.

Examples:
  # Project an adapter to rank 4
  lorafold compat low-rank-lora --repo_id org/name --filename a.safetensors \\
    --new_rank 4 --new_lora_path small.safetensors

A random projection loses far more than the SVD that `lorafold resize` uses."""


def main(arguments: list[str]) -> None:
    """Parses the flags of the random projection script, and resizes."""
    parser = Parser("low-rank-lora", _HELP)
    parser.flag("repo_id", "The repository on the Hub.", "ORG/NAME", required=True)
    parser.flag("filename", "The adapter's file in that repository.", "FILE", required=True)
    parser.flag("new_rank", "The new rank.", "N", required=True, type=int)
    parser.flag("new_lora_path", "The file to write.", "FILE", required=True)
    parser.switch("use_sparse", "Use a sparse projection. Default: a Gaussian one.")
    parser.switch("check_error", "List the error of every module.")
    flags = parser.parse(arguments)
    with progress_bar(quiet=False) as progress:
        report = lorafold.resize(
            f"{flags.repo_id}/{flags.filename}",
            flags.new_lora_path,
            rank=flags.new_rank,
            method="sparse" if flags.use_sparse else "gaussian",
            force=True,
            progress=progress,
        )
    show(report, lambda report: resize.lines(report, every_module=flags.check_error))
