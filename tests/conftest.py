"""Fixtures for tests that need something from outside the repository."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of reference files beside the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the reference folder ../shared is absent")
    return folder


@pytest.fixture(scope="session")
def hub():
    """Skips when the Hub cannot be reached, except in CI, where that must not pass unseen."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url("openai-community/gpt2", "config.json"), timeout=20)
    except Exception as error:  # Its type depends on the Hub client's HTTP library.
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"the Hub cannot be reached: {error}")
