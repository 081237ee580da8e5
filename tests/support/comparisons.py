"""The figures of a comparison, from whole updates in float64."""

import pytest
import torch


def updates_of(pairs, scale):
    return {name: scale * up.double() @ down.double() for name, (up, down) in pairs.items()}


def differences(tuned, base):
    return {name: tensor.double() - base[name].double() for name, tensor in tuned.items()}


def assert_figures(found, updates, chosen=lambda name: True, tolerance=1e-6):
    """`updates` has a dict of tensors for each input, in which a missing one is zero."""
    shapes = {name: t.shape for own in updates for name, t in own.items() if chosen(name)}
    vectors = [
        torch.cat(
            [own.get(n, torch.zeros(shape)).double().flatten() for n, shape in shapes.items()]
        )
        for own in updates
    ]
    close = {"rel": tolerance, "abs": tolerance}
    assert found.norms == pytest.approx([v.norm().item() for v in vectors], **close)
    for row, a in enumerate(vectors):
        cosines = [
            (a @ b / a.norm() / b.norm()).item() if a.any() and b.any() else None for b in vectors
        ]
        distances = [((b - a).norm() / a.norm()).item() if a.any() else None for b in vectors]
        for figures, expected in ((found.cosine, cosines), (found.distance, distances)):
            assert list(figures[row]) == [
                e if e is None else pytest.approx(e, **close) for e in expected
            ]
