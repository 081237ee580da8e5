"""The index math that leads from a parameter to the tensors of a GGUF file."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorafold.architectures.core.gguf_layouts import chained
from lorafold.placement import IndexMap

_STARTS, _STEPS = st.integers(0, 12), st.integers(1, 4)
MAPS = st.builds(
    lambda n, a, b, c, d: IndexMap(range(a, a + n * b, b), range(c, c + n * d, d)),
    *(st.integers(0, 20), _STARTS, _STEPS, _STARTS, _STEPS),
)


@pytest.mark.slow
@given(MAPS, MAPS)
def test_chained_maps_lead_where_the_two_lead_in_turn(first, second):
    onward = dict(zip(*second, strict=True))
    expected = [(a, onward[b]) for a, b in zip(*first, strict=True) if b in onward]
    found = [pair for run in chained((first,), (second,)) for pair in zip(*run, strict=True)]
    assert found == expected
