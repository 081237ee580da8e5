"""Switches the compiled kernels on and off."""

import pytest


def use_kernels(monkeypatch):
    """Sends every tile through the kernels, or skips the test where they cannot run."""
    features = pytest.importorskip("llvmlite.binding").get_host_cpu_features()
    if not (features.get("avx2") and features.get("f16c")):
        pytest.skip("the kernels need AVX2 and F16C")
    monkeypatch.setenv("LORAFOLD_COMPILED", "1")


def use_no_kernels(monkeypatch):
    monkeypatch.setenv("LORAFOLD_COMPILED", "0")
