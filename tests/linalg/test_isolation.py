"""The caller's torch settings change no result, and no call changes them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import lorafold
from tests.support import commands, plain


@contextmanager
def setting(get, put, value):
    before = get()
    put(value)
    try:
        yield
        assert get() == value
    finally:
        put(before)


SETTINGS = {
    "bfloat16": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16),
    "float64": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "device": lambda: torch.device("meta"),
    "autocast": lambda: torch.autocast("cpu"),
    "inference": torch.inference_mode,
    "precision": lambda: setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
}


@pytest.mark.slow_except("bfloat16", "inference")
@pytest.mark.parametrize("name", SETTINGS)
def test_every_command_gives_the_same_bytes(name, clean_run, job, tmp_path, monkeypatch):
    wide = {"w.weight": plain.noise(90, 70)}
    tuned = {"w.weight": plain.noise(90, 70, seed=1)}

    def random_results():
        reports = [
            lorafold.combine([job.adapter, (job.adapter, 0.5)], method="dare"),
            lorafold.resize(job.adapter, rank=2, method="sparse"),
            lorafold.merge(job.base, job.adapter, dtype="bfloat16", rounding="stochastic"),
            lorafold.extract(wide, tuned, rank=2),
        ]
        return [report.tensors for report in reports]

    expected, values, state = random_results(), commands._values, torch.get_rng_state()
    monkeypatch.setattr(commands, "_values", str)  # the test's own reading comes afterwards
    with SETTINGS[name]():
        found, outputs = random_results(), commands.run_all(clean_run[0], tmp_path / "all")
    commands.assert_same(found, expected)
    commands.assert_same(list(map(values, outputs)), clean_run[1])
    assert torch.equal(torch.get_rng_state(), state)


def test_overlapping_calls_leave_every_thread_its_count(job):
    def in_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    both_running, seen = threading.Barrier(2), set()

    def merge(_):
        def progress(stage, done, total):
            if done == total:
                both_running.wait(20)
                seen.update([torch.get_num_threads(), in_a_new_thread()])

        lorafold.merge(job.base, job.adapter, workers=1, progress=progress)
        return torch.get_num_threads()

    with setting(torch.get_num_threads, torch.set_num_threads, 3), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(merge, range(2))) == [3, 3]
        assert seen == {3} and in_a_new_thread() == 3
