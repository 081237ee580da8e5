"""`rank_pattern` and `alpha_pattern` choose as PEFT does, without trying each key on each name."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from peft.utils.other import get_pattern_key

from lorafold.adapters import patterns

NAMES = st.lists(st.sampled_from(["a", "b", "a_b", "1", "11", "a-b"]), min_size=1, max_size=4)
KEYS = st.builds(
    lambda start, parts, dot, end: start + dot.join(parts) + end,
    st.sampled_from(["", "^", ".*", r".*\.", ".", r"^(a\.)?", "b|"]),
    NAMES,
    st.sampled_from([".", r"\."]),
    st.sampled_from(["", "$", ".*"]),
)


@pytest.mark.slow
@settings(max_examples=400)
@given(st.lists(KEYS, max_size=8, unique=True), st.lists(NAMES.map(".".join), max_size=8))
def test_the_first_key_that_peft_finds_wins(keys, names):
    values = {key: number for number, key in enumerate(keys)}
    overrides = patterns.PatternOverrides(values, "a config")
    for name in names:
        assert overrides.get(name, None) == values.get(get_pattern_key(keys, name))


def test_a_key_for_every_module_costs_one_search_each_at_most(monkeypatch):
    names = [f"model.layers.{number}.self_attn.q_proj" for number in range(300)]
    searches, search = [], patterns.Pattern.found_in
    monkeypatch.setattr(patterns.Pattern, "found_in", lambda *a: searches.append(a) or search(*a))
    for start in ("", "^", ".*", r".*\.", r"^(text_model\.)?"):
        searches.clear()
        keys = [start + name.removeprefix("model." * ("*" in start)) for name in names]
        overrides = patterns.PatternOverrides(dict(zip(keys, range(300), strict=True)), "a config")
        assert [overrides.get(name, None) for name in names] == list(range(300))
        assert len(searches) <= len(names)
