"""lorafold compat: the flags of the scripts that lorafold replaces, translated to its own calls."""

from importlib import import_module

import typer

SCRIPTS = {
    "rwkv-merge": "Merge an RWKV adapter, with a schedule for alpha.",
    "lit-llama": "lit-llama's convert_lora_weights.py.",
    "mmpretrain": "mmpretrain's merge_lora_weight.py.",
    "low-rank-lora": "Random projection of an adapter on the Hub.",
    "kohya-resize": "kohya's resize_lora.py.",
}

app = typer.Typer(
    help="Run with the flags of a script that lorafold replaces.\n\n\b\nExample:\n"
    "  lorafold compat kohya-resize --model style.safetensors --save_to b.pt",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def _run(context: typer.Context) -> None:
    """Each script parses its own flags, with argparse, as the originals do."""
    import_module(f"{__name__}.{str(context.info_name).replace('-', '_')}").main(context.args)


for _name, _summary in SCRIPTS.items():
    _settings = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(_name, help=_summary, add_help_option=False, context_settings=_settings)(_run)
