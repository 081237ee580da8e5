"""Lowers the rank of an adapter on the Hub by random projection. An existing output is replaced."""

import lorafold
from lorafold.cli import resize
from lorafold.cli.compat import Parser
from lorafold.cli.progress import progress_bar
from lorafold.cli.terminal import show


def main(arguments: list[str]) -> None:
    """Parses the flags of the random projection script, and resizes."""
    example = (
        "--repo_id org/name --filename a.safetensors --new_rank 4 --new_lora_path b.safetensors"
    )
    parser = Parser("low-rank-lora", __doc__, example)
    parser.flag("repo_id", "the repository on the Hub", required=True)
    parser.flag("filename", "the adapter's file in it", required=True)
    parser.flag("new_rank", "the rank to project to", required=True, type=int)
    parser.flag("new_lora_path", "the file to write", required=True)
    parser.switch("use_sparse", "use a sparse projection instead of a Gaussian one")
    parser.switch("check_error", "list the error of every module")
    flags = parser.parse_args(arguments)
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
