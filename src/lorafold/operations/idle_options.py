"""Tells the user of an option that was given, but that had no bearing on the result.

Most options always take effect, or are refused where they cannot. Those listed here depend on the
inputs, so the code that acts on one calls `took_effect` with its name.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

_WHY_IDLE = {
    "alpha": "no module takes an alpha here",
    "config": "the adapter's format takes no settings from a config, or its own file has them",
    "conv_rank": "there is no convolution to reduce",
    "depth_by": "neither --strength nor --alpha is a curve over depth",
    "device": "this job runs on the CPU",
    "fan_in_fan_out": "the files already show which way round each weight is stored",
    "fused_parts": "the adapter's format has no fused factors",
    "heal_by": "there is no --heal",
    "initial": "there is no adapter to apply it to",
    "max_shard_size": "the result stays in memory",
    "qkv_order": "no adapter is applied to the fused QKV weights of a MiniMax H3 base",
    "rounding": "no changed weight is stored in a narrower type than it is computed in",
    "seed": "nothing in this job is random",
    "tokenizer": "there is no text to --calibrate or --evaluate on",
    "window_tokens": "there is no text to --calibrate or --evaluate on",
    "windows": "it counts the windows of --calibrate, and there is no such text",
}
_ALWAYS_MET = {"device": "cpu"}


def idle_option_warnings(
    given: Mapping[str, object], defaults: Mapping[str, object], effective: Collection[str]
) -> Iterator[str]:
    """Yields a warning for each of the `given` arguments that asks for something in vain."""
    for name in (name for name in given if name in _WHY_IDLE and name not in effective):
        value = given[name]
        if value is not None and str(value) not in (str(defaults[name]), _ALWAYS_MET.get(name)):
            flag = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
            yield f"{flag} has no effect, since {_WHY_IDLE[name]}"
