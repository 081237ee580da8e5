"""Writes lorafold's list of diffusers' classes: `python -m tests.support.class_list`."""

import json
import math
import re
from contextlib import suppress

import torch

from lorafold.architectures.core import diffusers_classes
from lorafold.architectures.core.detection import DetectedLayout
from tests.support import denoisers

_NUMBER = re.compile(r"(?<![^._])\d+(?![^._])")


def shapes_of(model):
    return {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}


def _tables(model):
    """The matrices that take no LoRA as a linear layer or a convolution does."""
    kinds = (torch.nn.Linear, *denoisers.CONVOLUTIONS)
    names = (n for n in matrices(shapes_of(model)) if not isinstance(model.get_submodule(n), kinds))
    return {_NUMBER.sub("#", name) for name in names}


def matrices(shapes):
    return {
        key.removesuffix(".weight"): (shape[0], math.prod(shape[1:]))
        for key, shape in shapes.items()
        if key.endswith(".weight") and len(shape) > 1
    }


def patterns(shapes):
    return {_NUMBER.sub("#", layer) for layer in matrices(shapes)}


def _other_settings(config):
    """Each change of one setting that may add layers."""
    for key, value in config.items():
        if isinstance(value, bool):
            yield {key: not value}
        elif value is None and re.search("dim|channels|embeds$", key):
            yield {key: denoisers.WIDTH}
        elif value == 0 and key.endswith(("layers", "blocks")):
            yield {key: 1}


def entry(name):
    model, tiny = denoisers.skeleton(name, denoisers.defaults(name)), denoisers.tiny_config(name)
    shapes = shapes_of(model)
    layers, optional, tables = patterns(shapes), set(), _tables(model)
    for change in ({}, *_other_settings(tiny)):
        with suppress(Exception):  # Some settings do not go together.
            model = denoisers.skeleton(name, tiny | change)
            optional |= patterns(shapes_of(model))
            tables |= _tables(model)
    table = next(iter(DetectedLayout(shapes, is_whole=True).candidates), None)
    return {
        "family": table and ("SD UNet" if table.component == "unet" else table.title),
        "lengths": sorted({length for shape in matrices(shapes).values() for length in shape}),
        "layers": " ".join(sorted(layers)),
        "optional_layers": " ".join(sorted(optional - layers)),
        "embeddings": " ".join(sorted(tables)),
    }


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(entry(name))}" for name in denoisers.names())
    diffusers_classes.FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
