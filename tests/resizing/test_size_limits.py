"""A `--max-size` that no ranks can meet is refused with its cause, and with steps that work."""

import re

import pytest
from safetensors.torch import save_file

import lorafold
from lorafold.errors import OutputError
from tests.support import plain

LIMIT = "12kB"


@pytest.fixture
def run(tmp_path):
    """Runs a command whose result has a saved head of 40 kB."""
    tensors = plain.base_tensors() | {"lm_head.weight": plain.noise(1000, plain.IN)}
    base = plain.save_model(tmp_path / "base", tensors)
    head = {"lm_head.weight": plain.noise(1000, plain.IN, seed=1)}
    pairs = plain.factors(plain.projections())
    adapter = plain.save_peft(tmp_path / "adapter", pairs, head, modules_to_save=["lm_head"])
    lorafold.merge(base, adapter, tuned := tmp_path / "tuned")
    commands = {
        "resize": lambda **options: lorafold.resize(adapter, base=base, **options),
        "convert": lambda **options: lorafold.convert(adapter, to="peft", base=base, **options),
        "combine": lambda **options: lorafold.combine([adapter], base=base, **options),
        "extract": lambda **options: lorafold.extract(base, tuned, **options),
    }
    return lambda command, **options: commands[command](**{"max_size": LIMIT} | options)


@pytest.mark.parametrize("command", ["resize", "convert", "combine", "extract"])
def test_a_saved_head_is_named_with_steps_that_work(run, command):
    with pytest.raises(OutputError, match=r"even at rank 1.*lm_head\.weight \(40\.0 kB\)") as error:
        run(command)
    message = str(error.value)
    assert run(command, skip=re.search("--skip '(.*)'", message)[1]).size_bytes <= 12_000
    assert run(command, max_size=re.search(r"--max-size to (\S+)", message)[1]).carried
    if command in ("resize", "convert"):
        assert ". --tables reduce stores" in message
        assert run(command, tables="reduce").size_bytes <= 12_000
    else:
        assert "`lorafold resize --tables reduce`" in message


@pytest.mark.parametrize("command", ["convert", "combine", "extract"])
def test_a_result_with_no_factors_keeps_to_the_limit_too(run, command):
    with pytest.raises(OutputError, match=r"stores whole: lm_head\.weight"):
        run(command, only="lm_head")


def test_factors_that_are_too_large_blame_nothing_else(job):
    with pytest.raises(OutputError, match=r"100 B\. Raise --max-size to \S+, or leave modules out"):
        lorafold.resize(job.adapter, max_size=100)


def test_a_large_header_is_named(tmp_path):
    factors = {"p.lora_up.weight": plain.noise(6, 2), "p.lora_down.weight": plain.noise(2, 5)}
    save_file(factors, file := tmp_path / "a.safetensors", {"thumbnail": "x" * 20_000})
    with pytest.raises(OutputError, match=r"header take 20\.\d kB.*lorafold metadata"):
        lorafold.resize(file, max_size=LIMIT)
