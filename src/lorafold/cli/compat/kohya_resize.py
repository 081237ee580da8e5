"""Resizes an adapter to the ranks that kohya's resize_lora.py chooses, replacing any old output."""

from lorafold.cli import resize
from lorafold.cli.compat.flags import Parser
from lorafold.cli.terminal import progress_bar, show
from lorafold.operations.resize import rules
from lorafold.operations.resize.api import Request, carry_out
from lorafold.operations.resize.sizing import Sizing

_TYPES = {"float": "float32", "fp16": "float16", "bf16": "bfloat16"}


def main(arguments: list[str]) -> None:
    example = "--model a.safetensors --save_to b.safetensors --new_rank 8"
    parser = Parser("kohya-resize", __doc__, example)
    parser.flag("model", "the adapter", required=True)
    parser.flag("save_to", "the file to write", required=True)
    parser.flag("new_rank", "the rank, or its cap under a method (default 4)", type=int, default=4)
    parser.flag("new_conv_rank", "likewise for convolutions (default: new_rank)", type=int)
    parser.flag("dynamic_method", "a rule for each module's rank", choices=rules.NAMES)
    parser.flag("dynamic_param", "the rule's parameter", type=float)
    parser.flag("save_precision", "the type (default float)", choices=_TYPES, default="float")
    parser.flag("device", "cpu (default) or cuda", default="auto")
    parser.switch("verbose", "list the error of every module")
    flags = parser.parse_args(arguments)
    criterion = None
    if flags.dynamic_method:
        if flags.dynamic_param is None:
            parser.error("--dynamic_method needs --dynamic_param")
        criterion = rules.Least.parse(f"{flags.dynamic_method}={flags.dynamic_param}")
    sizing = Sizing(flags.new_rank, flags.new_conv_rank, rule=rules.Kohya(criterion))
    request = Request(sizing, dtype=_TYPES[flags.save_precision], device=flags.device, force=True)
    with progress_bar(quiet=False) as progress:
        report = carry_out(request, flags.model, flags.save_to, progress)
    show(report, False, lambda report: resize.lines(report, every_module=flags.verbose))
