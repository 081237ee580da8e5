"""The list of families is complete, and no two of them claim one model."""

import pkgutil
from collections import Counter
from importlib import import_module

import pytest

from lorafold import architectures
from lorafold.architectures.registry import ARCHITECTURES


def test_every_family_s_file_is_listed_once():
    names = {found.name for found in pkgutil.iter_modules(architectures.__path__)}
    files = [import_module(f"{architectures.__name__}.{n}") for n in names - {"core", "registry"}]
    assert Counter(file.ARCHITECTURE for file in files) == Counter(ARCHITECTURES)


def width_tables(family):
    return family.widths if isinstance(family.widths, tuple) else [family.widths]


@pytest.mark.parametrize(
    "claims",
    [
        lambda family: family.model_types,
        lambda family: [name for table in width_tables(family) for name in table.MODEL_TYPES],
        lambda family: {mapping.name for mapping in family.gguf},
        lambda family: {name for mapping in family.gguf for name in mapping.model_types},
    ],
    ids=["model types", "width tables", "GGUF architectures", "GGUF model types"],
)
def test_no_model_is_claimed_twice(claims):
    counts = Counter(name for family in ARCHITECTURES for name in claims(family))
    assert counts and [name for name, count in counts.items() if count > 1] == []
