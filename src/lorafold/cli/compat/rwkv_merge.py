"""Merges an RWKV adapter, with an alpha that may vary over the adapted weights."""

import lorafold
from lorafold.cli import compat, plots
from lorafold.cli.compat import Parser
from lorafold.cli.terminal import print_notice
from lorafold.errors import MismatchError
from lorafold.storage.containers import container_for


def main(arguments: list[str]) -> None:
    """Parses the flags of the RWKV merge script, and merges."""
    parser = Parser("rwkv-merge", __doc__, "--base_model b.pth --lora_load l.pth --save out.pth")
    parser.flag("base_model", "the base", required=True)
    parser.flag("lora_load", "the adapter", required=True)
    parser.flag("save", "the file to write", required=True)
    parser.flag("lora_schedule", "default const", choices=("const", "linear", "poly"))
    parser.flag("lora_alpha", "alpha, or its first value (default: the rank)", type=float)
    parser.flag("lora_beta", "its last value under linear (default: the rank)", type=float)
    parser.flag("lora_strategy", "depth:alpha points under poly, such as 0:8,0.5:32,1:8")
    parser.switch("plot", "draw the schedule, into the output's name + .png")
    flags = parser.parse_args(arguments)
    if not container_for(flags.save):
        parser.error("--save needs an ending, such as .pth")
    if (flags.lora_schedule == "poly") != (flags.lora_strategy is not None):
        parser.error("--lora_schedule poly and --lora_strategy go together")
    if flags.lora_beta is not None and flags.lora_schedule != "linear":
        parser.error("--lora_beta needs --lora_schedule linear")

    if flags.lora_alpha is not None and flags.lora_schedule == "poly":
        print_notice(
            "warning", "--lora_alpha has no effect, since --lora_strategy gives every alpha"
        )
    assumed, alpha = "depth counts the adapted weights", flags.lora_strategy
    if alpha is None:
        ends = {"alpha": flags.lora_alpha, "beta": flags.lora_beta}
        if flags.lora_schedule != "linear":
            del ends["beta"]
        for name in [name for name, value in ends.items() if value is None]:
            ends[name] = _rank(flags.lora_load)
            assumed += f"; {name} is the rank, {ends[name]}"
        alpha = "..".join(map(str, ends.values()))
    report = compat.run_merge(
        flags.base_model,
        flags.lora_load,
        flags.save,
        assumed=assumed,
        alpha=alpha,
        depth_by="tensor",
    )
    plots.draw("merge", report, f"{flags.save}.png" if flags.plot else None)


def _rank(adapter: str) -> int:
    ranks = {module.rank for module in lorafold.inspect(adapter).modules if module.rank}
    if len(ranks) != 1:
        raise MismatchError(f"{adapter} has no one rank for alpha to default to; pass --lora_alpha")
    return ranks.pop()
