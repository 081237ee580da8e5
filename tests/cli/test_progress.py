"""What the progress bar shows for each kind of stage."""

import pytest

from lorafold.cli.progress import progress_bar


@pytest.mark.parametrize(
    ("stage", "counts_adapters", "amount"),
    [
        ("Merging", False, "0.5/2.0 MB"),
        ("Downloading model.safetensors", False, "0.5/2.0 MB"),
        ("Generating text", False, "25%"),
        ("Healing", False, "25%"),
        ("Distilling", False, "25%"),
        ("Resizing", True, "500000/2000000"),
    ],
)
def test_only_a_stage_that_moves_files_shows_bytes(
    stage, counts_adapters, amount, capsys, monkeypatch
):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    for name, value in {"TERM": "xterm", "COLUMNS": "100", "NO_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    with progress_bar(quiet=False, counts_adapters=counts_adapters) as progress:
        progress(stage, 500_000, 2_000_000)
    shown = capsys.readouterr().err
    assert amount in shown and ("MB" in shown) == ("MB" in amount)
