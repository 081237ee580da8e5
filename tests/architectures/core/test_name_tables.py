"""A mapping moves rows between a fused or swapped weight and its parts, in both directions."""

import pytest

from lorafold.architectures.core.name_tables import mappings

(FUSED,) = mappings("", "", {"qkm": "q k m*2"})
(SWAPPED,) = mappings("", "", {"modulation": "norm"}, swapped=True)


@pytest.mark.parametrize(
    ("mapping", "part", "rows"),
    [(FUSED, 1, [2, 3]), (FUSED, 2, [4, 5, 6, 7]), (SWAPPED, 0, [4, 5, 6, 7, 0, 1, 2, 3])],
)
def test_a_part_has_its_rows_of_the_original_weight(mapping, part, rows):
    def pairs(maps):
        return {
            old: new for source, target in maps for old, new in zip(source, target, strict=True)
        }

    assert pairs(mapping.to_original(part, 8)) == dict(enumerate(rows))
    assert pairs(mapping.to_part(part, 8)) == {row: own for own, row in enumerate(rows)}
