"""Single layers of every kind, and a check of a merge against a trainer's forward pass."""

import copy

import pytest
import torch
from torch import nn

import lorafold
from tests.support import plain

# A layer's constructor, and the shape of an input.
LAYERS = {
    "linear": (lambda: nn.Linear(24, 36), (5, 24)),
    "no bias": (lambda: nn.Linear(36, 24, bias=False), (5, 36)),
    "square": (lambda: nn.Linear(24, 24), (5, 24)),
    "conv": (lambda: nn.Conv2d(24, 36, 3, padding=1), (2, 24, 5, 5)),
    "oblong conv": (lambda: nn.Conv2d(24, 36, (3, 2)), (2, 24, 5, 5)),
    "pointwise": (lambda: nn.Conv2d(24, 36, 1), (2, 24, 3, 3)),
    "grouped": (lambda: nn.Conv2d(24, 36, 2, groups=3), (2, 24, 3, 3)),
    "conv1d": (lambda: nn.Conv1d(24, 36, 3), (2, 24, 6)),
    "conv3d": (lambda: nn.Conv3d(6, 4, 2), (2, 6, 3, 3, 3)),
    "embedding": (lambda: nn.Embedding(30, 24), None),
}


def swept(*values):
    """Parameters that only the long sweep runs."""
    return [pytest.param(value, marks=pytest.mark.sweep) for value in values]


def network(kind):
    """A model whose one layer is called `layer`."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("layer", LAYERS[kind][0]())
    return model.eval().requires_grad_(False)


@torch.no_grad()
def outputs(model, kind):
    shape = LAYERS[kind][1]
    return model(plain.noise(*shape, seed=7) if shape else torch.arange(30))


@torch.no_grad()
def move(module, by=0.1):
    """Moves every trainable parameter, as training would."""
    for seed, parameter in enumerate(p for p in module.parameters() if p.requires_grad):
        parameter.add_(by * plain.noise(*parameter.shape, seed=seed))


def train_in_peft(kind, config, folder):
    """Saves an adapter for the layer, and returns the outputs with it unmerged."""
    import peft

    trained = peft.get_peft_model(network(kind), copy.deepcopy(config)).eval()
    move(trained)
    trained.save_pretrained(folder)
    return outputs(trained, kind)


def assert_acts_as(kind, adapter, expected, **options):
    """The adapter's merge gives those outputs, verifies, and is what its plain LoRA merges to."""
    model = network(kind)
    base, before = copy.deepcopy(model.state_dict()), outputs(model, kind)
    merged = lorafold.merge(base, adapter, **options).tensors
    model.load_state_dict(merged)
    assert (expected - before).abs().max() > 1e-3, "the adapter changes too little"
    torch.testing.assert_close(outputs(model, kind), expected, rtol=0, atol=2e-5)
    assert lorafold.verify(merged, base, adapter, **options).faithful
    assert not lorafold.verify(base, base, adapter, **options).faithful
    lora = lorafold.convert(adapter, to="comfy", base=base, rank=36, **options)
    assert lora.error < 1e-3
    plain.assert_same(lorafold.merge(base, lora.tensors).tensors, merged)
    return merged


def cayley(skew):
    """(I + Q) (I − Q)⁻¹ in float64."""
    identity = torch.eye(skew.shape[-1], dtype=torch.float64)
    return (identity + skew.double()) @ (identity - skew.double()).inverse()
