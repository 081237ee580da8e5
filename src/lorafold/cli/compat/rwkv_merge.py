"""Merges an RWKV adapter, with an alpha that may vary over the adapted weights."""

import lorafold
from lorafold.cli import compat, plots
from lorafold.cli.compat import Parser
from lorafold.cli.terminal import print_notice
from lorafold.errors import MismatchError
from lorafold.storage.containers import container_for

_HELP = """
Merge an RWKV adapter, with an alpha that may vary from layer to layer.

Examples:
  # Merge an adapter that was trained with alpha 32
  lorafold compat rwkv-merge --base_model rwkv.pth --lora_load rwkv-lora.pth \\
    --save out.pth --lora_alpha 32
"""


def main(arguments: list[str]) -> None:
    """Parses the flags of the RWKV merge script, and merges."""
    parser = Parser("rwkv-merge", _HELP)
    parser.flag("base_model", "The base model.", "FILE", required=True)
    parser.flag("lora_load", "The adapter.", "FILE", required=True)
    parser.flag("save", "The file to write.", "FILE", required=True)
    text = "Alpha, or with a linear schedule its first value. Default: the rank."
    parser.flag("lora_alpha", text, "A", type=float)
    text = "How alpha varies over the adapted weights: const, linear or poly. Default: const."
    parser.flag("lora_schedule", text, "NAME", choices=("const", "linear", "poly"))
    text = "The last value of a linear schedule. Default: the rank."
    parser.flag("lora_beta", text, "B", type=float)
    text = "The depth:alpha points of a poly schedule, such as 0:8,0.5:32,1:8."
    parser.flag("lora_strategy", text, "POINTS")
    parser.switch("plot", "Draw the schedule, under the output's name with .png added.")
    flags = parser.parse(arguments)
    if not container_for(flags.save):
        parser.error(f"--save needs a file name with an ending such as .pth, not {flags.save!r}")
    if (flags.lora_schedule == "poly") != (flags.lora_strategy is not None):
        parser.error("--lora_schedule poly and --lora_strategy need each other, so give both")
    if flags.lora_beta is not None and flags.lora_schedule != "linear":
        parser.error("--lora_beta needs --lora_schedule linear")

    if flags.lora_alpha is not None and flags.lora_schedule == "poly":
        print_notice(
            "warning", "--lora_alpha has no effect, since --lora_strategy gives every alpha"
        )
    assumed, alpha, varies = [], flags.lora_strategy, True
    if alpha is None:
        ends = {"alpha": flags.lora_alpha, "beta": flags.lora_beta}
        if flags.lora_schedule != "linear":
            del ends["beta"]
        for name in [name for name, value in ends.items() if value is None]:
            ends[name] = _rank(flags.lora_load)
            assumed.append(f"{name} is the rank, {ends[name]}")
        alpha, varies = "..".join(map(str, ends.values())), len(set(ends.values())) > 1
    assumed += ["the schedule runs over the adapted weights in order"] * varies
    names = ("lora_strategy",) if flags.lora_strategy else ("lora_alpha", "lora_beta")
    given = [f"--{name}" for name in names if getattr(flags, name) is not None]
    report = compat.run_merge(
        flags.base_model,
        flags.lora_load,
        flags.save,
        assumed="; ".join(assumed),
        alpha_source=" and ".join(given) or "the rank",
        alpha=alpha,
        depth_by="tensor" if varies else "block",  # the default, so that no warning names it
    )
    plots.draw("merge", report, f"{flags.save}.png" if flags.plot else None)


def _rank(adapter: str) -> int:
    ranks = {module.rank for module in lorafold.inspect(adapter).modules if module.rank}
    if len(ranks) != 1:
        raise MismatchError(
            f"alpha defaults to the rank, but the modules of {adapter} do not share one; pass "
            "--lora_alpha, and for a linear schedule --lora_beta too"
        )
    return ranks.pop()
