"""TIES and DARE in pieces, against their definitions on whole tensors."""

import weakref

import pytest
import torch
from peft.utils import merge_utils

from lorafold.linalg import mixing
from tests.support.plain import noise

WEIGHTS = [0.7, -0.5, 1.25]
SHAPE = (310, 450)  # more than two pieces


@pytest.mark.parametrize("density", [1e-9, 0.3, 1.0])
def test_ties_is_that_of_peft(density):
    updates = [noise(*SHAPE[::-1], seed=seed).double().T for seed in range(3)]
    weights = torch.tensor(WEIGHTS, dtype=torch.float64)
    theirs = merge_utils.ties([u.contiguous() for u in updates], weights, density)
    ours = mixing.ties([update.clone for update in updates], WEIGHTS, density)
    torch.testing.assert_close(ours, theirs)


def test_ties_keeps_the_exact_share_of_elements_that_are_equal():
    update = noise(*SHAPE).mul(2).round()
    kept = mixing.ties([update.clone], [1.0], 0.4)
    assert kept.count_nonzero() == int(0.4 * update.numel())
    assert kept[kept != 0].abs().min() >= update[kept == 0].abs().max()


def test_ties_counts_more_updates_than_a_byte_holds():
    update = noise(3, 4)
    torch.testing.assert_close(mixing.ties([update.clone] * 300, [1.0] * 300, 1.0), update)


def test_dare_draws_one_number_for_each_element_in_order():
    updates, generator = [noise(*SHAPE, seed=seed) for seed in range(3)], torch.Generator()
    ours = mixing.dare([u.clone for u in updates], WEIGHTS, 0.3, generator.manual_seed(4))
    masks = torch.rand(3, *SHAPE, generator=generator.manual_seed(4)) < 0.3
    terms = zip(WEIGHTS, masks, updates, strict=True)
    torch.testing.assert_close(ours, sum(w * mask * update / 0.3 for w, mask, update in terms))


@pytest.mark.parametrize("generator", [[], [torch.Generator()]], ids=["ties", "dare"])
def test_memory_holds_only_the_total_beside_the_update_at_hand(generator):
    made = []

    def load():
        assert sum(reference() is not None for reference in made) <= 1
        made.append(weakref.ref(update := noise(5, 6, seed=len(made) % 8)))
        return update

    (mixing.dare if generator else mixing.ties)([load] * 8, [1.0] * 8, 0.5, *generator)
    assert len(made) >= 8
