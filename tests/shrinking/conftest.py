"""A tiny Llama and a text to calibrate it on."""

import pytest

from tests.support import widths


@pytest.fixture
def text(tmp_path):
    (tmp_path / "sample.txt").write_text(" ".join(widths.words()))
    return tmp_path / "sample.txt"


@pytest.fixture
def llama(tmp_path):
    return widths.saved(widths.transformer("llama", tie_word_embeddings=True), tmp_path / "llama")
