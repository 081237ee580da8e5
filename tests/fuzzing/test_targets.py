"""A damaged input gives a report or a message, and never another exception."""

import random
from contextlib import suppress

import pytest

import lorafold
from tests.fuzzing.targets import TARGETS

# So few damaged references still name a file that 50 trials are not enough for them.
CASES = [(name, 250 if name == "references" else 50) for name in TARGETS]
CASES += [pytest.param(name, 250, marks=pytest.mark.slow) for name, count in CASES if count < 250]


@pytest.mark.parametrize(("name", "trials"), CASES)
def test_damage_is_met_with_a_result_or_a_message(name, trials, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trial, done = TARGETS[name](tmp_path), 0
    for seed in range(trials):
        with suppress(lorafold.LorafoldError):
            done += trial(random.Random(seed)).version
    assert 0 < done < trials, "the damage is too heavy, or too light, to try the parser"
