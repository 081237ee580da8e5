"""Resizes an adapter to the ranks that kohya's resize_lora.py chooses, replacing any old output."""

from __future__ import annotations

from collections.abc import Mapping

from lorafold.adapters.files import AdapterHints
from lorafold.cli import resize
from lorafold.cli.compat import Parser
from lorafold.cli.progress import progress_bar
from lorafold.cli.terminal import print_notice, show
from lorafold.dialects.reading import open_adapter
from lorafold.execution.options import OutputRequest, RunOptions
from lorafold.operations.calls import operation
from lorafold.operations.resize.api import ResizeReport, resize_opened
from lorafold.operations.writing import AdapterWriter
from lorafold.publishing.naming import recorded_input
from lorafold.publishing.provenance import OptionValue, Provenance
from lorafold.publishing.stamps import recording
from lorafold.resizing.methods import ResizeMethod
from lorafold.resizing.sizing import RULE_NAMES, KohyaRankRule, RankRule, RankTarget
from lorafold.storage.hub import HubAccess
from lorafold.wording import parse_count

_RECORDED = ("new_rank", "new_conv_rank", "dynamic_method", "dynamic_param", "save_precision")
_TYPES = {"float": "float32", "fp16": "float16", "bf16": "bfloat16"}
_HELP = """
Resize an adapter to the ranks that kohya's resize_lora.py would choose.

Examples:
  # Lower every module to rank 8
  lorafold compat kohya-resize --model style.safetensors \\
    --save_to small.safetensors --new_rank 8
"""


def main(arguments: list[str]) -> None:
    """Parses the flags of kohya's resize_lora.py, and resizes."""
    parser = Parser("kohya-resize", _HELP)
    parser.flag("model", "The adapter to resize.", "FILE", required=True)
    parser.flag("save_to", "The file to write.", "FILE", required=True)
    text = "The new rank, or with --dynamic_method the highest rank. Default: 4."
    parser.flag("new_rank", text, "N", type=int, default=4)
    parser.flag("new_conv_rank", "The same for convolutions. Default: --new_rank.", "N", type=int)
    text = f"Choose each module's rank by a rule: {', '.join(RULE_NAMES)}. Default: no rule."
    parser.flag("dynamic_method", text, "RULE", choices=RULE_NAMES)
    parser.flag("dynamic_param", "The rule's number, such as 0.95 for sv_fro.", "P", type=float)
    text = "The type to write: float, fp16 or bf16. Default: float."
    parser.flag("save_precision", text, "TYPE", choices=_TYPES, default="float")
    parser.flag("device", "Where to compute: cpu or cuda. Default: cpu.", "DEVICE", default="auto")
    text = "Has no effect, because a LoRA's SVD is computed exactly."
    parser.flag("svd_lowrank_niter", text, "N", type=int)
    parser.switch("verbose", "List the error of every module.")
    flags = parser.parse(arguments)
    criterion = None
    if flags.dynamic_method:
        if flags.dynamic_param is None:
            parser.error("--dynamic_method needs --dynamic_param")
        criterion = RankRule.parse(f"{flags.dynamic_method}={flags.dynamic_param}")
    elif flags.dynamic_param is not None:
        print_notice("warning", "--dynamic_param has no effect without --dynamic_method")
    rank, conv = parse_count(flags.new_rank, "--new_rank"), flags.new_conv_rank
    conv_rank = None if conv is None else parse_count(conv, "--new_conv_rank")
    rank_target = RankTarget(rank=rank, conv_rank=conv_rank, rule=KohyaRankRule(criterion))
    with progress_bar(quiet=False) as progress:
        dtype = _TYPES[flags.save_precision]
        request = OutputRequest.parse(flags.save_to, dtype=dtype, force=True, is_adapter=True)
        run = RunOptions.parse(device=flags.device, progress=progress)
        writer = AdapterWriter(rank_target=rank_target, request=request, run=run)
        report = _resize(flags.model, writer, {name: getattr(flags, name) for name in _RECORDED})
    show(report, lambda report: resize.lines(report, every_module=flags.verbose))
    if report.size_bytes > report.size_before_bytes:
        print_notice(
            "warning",
            f"{flags.save_to} is larger than {flags.model}. Like kohya's script, this command "
            "writes float32 unless you give --save_precision, and it may raise a rank to "
            "--new_rank; `lorafold resize` keeps the type and raises no rank",
        )


@operation
def _resize(
    model: str, writer: AdapterWriter, flags: Mapping[str, OptionValue | None]
) -> ResizeReport:
    adapter = open_adapter(model, HubAccess(progress=writer.run.runner.progress), AdapterHints())
    provenance = Provenance(
        command="compat kohya-resize",
        inputs=(recorded_input("adapter", model),),
        options={name: value for name, value in flags.items() if value is not None},
    )
    with recording(lambda _: provenance):
        return resize_opened(adapter, writer, ResizeMethod())
