"""Trigger words go with an adapter, or their loss is named."""

import json

from safetensors.torch import save_file

import lorafold
from tests.support import single_files


def saved(path, seed, word, **header):
    tags = json.dumps({"10_set": {word: 20, "photo": 3}})
    header |= {"modelspec.trigger_phrase": word, "ss_tag_frequency": tags}
    save_file(single_files.adapter("comfy", alpha=4.0, seed=seed), path, header)
    return path


def test_a_combination_has_everyones_words_and_the_base_that_they_agree_on(tmp_path):
    cat = saved(tmp_path / "a.safetensors", 0, "cat", ss_v2="False", ss_clip_skip="1")
    ink = saved(
        tmp_path / "b.safetensors", 5, "ink", ss_v2="False", ss_clip_skip="2", trigger="wet"
    )
    header = lorafold.combine([cat, ink]).metadata
    assert json.loads(header["ss_tag_frequency"]) == {"10_set": {"cat": 20, "ink": 20, "photo": 6}}
    assert (header["modelspec.trigger_phrase"], header["trigger"]) == ("cat, ink", "wet")
    assert header["ss_v2"] == "False" and "ss_clip_skip" not in header


def test_a_container_without_a_header_names_their_loss(tmp_path):
    cat = saved(tmp_path / "a.safetensors", 0, "cat")
    (warning,) = lorafold.resize(cat, tmp_path / "small.pt", rank=2).warnings
    assert "trigger words" in warning
