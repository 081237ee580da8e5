"""However a command ends, it says what is true of the disk, and shows no traceback."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support import plain

# Runs the command line, and sends it a signal just after the function `{after}` has returned.
INTERRUPTED = """
import os, signal, importlib
from lorafold.__main__ import main
owner, name = importlib.import_module("{module}"), "{after}"
real = getattr(owner, name)
def then_interrupt(*arguments, **options):
    result = real(*arguments, **options)
    if "{when}" in str(arguments):
        os.kill(os.getpid(), signal.SIGINT)
    return result
setattr(owner, name, then_interrupt)
main()
"""


def interrupted(job, **place):
    command = [sys.executable, "-c", INTERRUPTED.format(**place), "merge", job.base, job.adapter]
    return subprocess.run(
        [*command, "-o", job.out],
        capture_output=True,
        text=True,
        check=False,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.mark.skipif(os.name != "posix", reason="it sends a signal")
@pytest.mark.slow
def test_an_interrupt_once_the_output_is_in_place_lets_the_command_finish(job):
    done = interrupted(job, module="os", after="replace", when=".out.lorafold/new")
    assert (done.returncode, done.stderr) == (0, "") and done.stdout.startswith("Merged")
    plain.assert_same(load_file(job.out / "model.safetensors"), job.expected)


@pytest.mark.skipif(os.name != "posix", reason="it sends a signal")
def test_an_interrupt_during_start_up_is_quiet(job):
    done = interrupted(job, module="builtins", after="__import__", when="'typer'")
    assert (done.returncode, done.stderr) == (130, "") and not job.out.exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs a device that is always full")
@pytest.mark.parametrize("writes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_full_stdout_is_one_error(job, writes):
    arguments = ["merge", job.base, job.adapter, "-o", job.out] if writes else ["--help"]
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "lorafold", *arguments]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith("error: ") and "No space left" in line
    assert ("was written" in line) == job.out.exists() == writes
