"""What `extract` says of a fine-tune's end token is true of the adapter that it writes."""

import json

import pytest

import lorafold
from tests.support import plain


def save(folder, tensors, end, files):
    """Saves a model whose end token has that number, in its config and in the given files."""
    plain.save_model(folder, tensors)
    tokens = {str(number): {"content": f"<{number}>"} for number in (1, 2)}
    contents = {
        "config.json": {"eos_token_id": end},
        "generation_config.json": {"eos_token_id": end},
        "tokenizer_config.json": {"eos_token": f"<{end}>", "added_tokens_decoder": tokens},
    }
    for name in ("config.json", *files):
        (folder / name).write_text(json.dumps(contents[name]))
    return folder


@pytest.mark.parametrize(
    ("files", "to", "said", "merged_file"),
    [
        (["generation_config.json"], "peft", "PEFT does not read it", "generation_config.json"),
        (["tokenizer_config.json"], "peft", "takes it from the tokenizer", "config.json"),
        (["generation_config.json"], "comfy", "differ in eos_token_id", None),
        ([], "peft", "differ in eos_token_id", None),
    ],
)
def test_an_end_token_is_called_lost_only_where_it_is(job, tmp_path, files, to, said, merged_file):
    base = save(tmp_path / "old", job.tensors, 1, files)
    tuned = save(tmp_path / "new", job.expected, 2, files)
    told = " ".join(lorafold.extract(base, tuned, job.out, rank=2, to=to).warnings)
    assert said in told and ("no adapter holds" in told) == (merged_file is None)
    lorafold.merge(base, job.out, tmp_path / "merged")
    settings = json.loads((tmp_path / "merged" / (merged_file or "config.json")).read_text())
    assert (
        settings["eos_token_id"]
        == {"generation_config.json": [2, 1], "config.json": 2, None: 1}[merged_file]
    )
