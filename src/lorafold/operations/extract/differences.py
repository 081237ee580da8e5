"""Pairs each tensor of a fine-tuned model with what the base has in its place."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lorafold.adapters.matrices import Matrix
from lorafold.adapters.updates.base import Computed
from lorafold.deferred import torch
from lorafold.errors import MismatchError
from lorafold.folding.drafts import base_recipes
from lorafold.folding.edits import Inputs, whole_weight
from lorafold.linalg.arithmetic import Arithmetic
from lorafold.matching.fitting import fit, matrix_shape
from lorafold.matching.names import Catalogue
from lorafold.matching.replacements import may_resize
from lorafold.matching.sites import Site
from lorafold.storage.tensors import CHUNK_ELEMENTS, Stored
from lorafold.weights.heads import LABEL_LAYER
from lorafold.weights.models import BUFFERS, Model
from lorafold.weights.ties import find_tie
from lorafold.wording import counted, shape_text, some

_NEW_HEAD = re.compile(r"(^|\.)(pooler|pre_classifier|classifier)\.")
# Settings that change no output, or that a merge sets by itself.
_NO_MATTER = re.compile(
    r"^_|dtype|version|token_id|cache|drop|label|vocab_size|tie_word|architectures"
)
_IN_A_BLOCK = re.compile(r"\.\d+\.")


@dataclass(frozen=True, eq=False)
class Difference(Computed):
    kind = "a difference"
    name: str
    tuned: Stored
    base: Stored | None = None  # if it is one tensor, laid out alike
    parts: Inputs = ()  # or else

    @property
    def shape(self) -> tuple[int, int]:
        return matrix_shape(self.tuned)

    @property
    def is_new(self) -> bool:
        """A head that the base lacks, or a table that has grown."""
        return not self.parts and (not self.base or self.base.count != self.tuned.count)

    def whole(self, arithmetic: Arithmetic) -> torch.Tensor:
        values = Matrix.of(self.tuned).load(arithmetic)
        if not self.base:
            return values.sub_(whole_weight(self.shape, self.parts, arithmetic))
        pieces = values.view(-1).split(CHUNK_ELEMENTS)
        for piece, old in zip(pieces, self.base.chunks(range(self.base.count)), strict=True):
            piece.sub_(arithmetic.take(old))
        return values

    def is_zero(self) -> bool:
        """A tensor that was only saved in another type has not changed."""
        return not self.is_new and all(
            torch.equal(new, old.to(new.dtype)) for new, old in self._chunks()
        )

    def norm(self) -> float:
        """Of a table that has grown, over the rows that both have."""
        chunks = (torch.dist(new.double(), old.double()).item() for new, old in self._chunks())
        return math.hypot(*chunks)

    def _chunks(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        if self.base:
            shared = range(min(self.base.count, self.tuned.count))
            yield from zip(self.tuned.chunks(shared), self.base.chunks(shared), strict=True)
        else:
            old = whole_weight(self.shape, self.parts, Arithmetic())
            yield self.tuned.load().view(self.shape), old


def differences(base: Model, tuned: Model) -> tuple[list[Difference], list[str]]:
    """From headers alone. Also gives the base's tensors that the fine-tuned model lacks."""
    tie = find_tie(base, base.architecture)
    recipes = base_recipes(base, tie)
    catalogue = Catalogue({name: recipe.spec for name, recipe in recipes.items()}, base.label)
    found, strays, unused = [], [], dict(base.weights)
    for name, tensor in tuned.weights.items():
        if BUFFERS.search(name) or not tensor.count or not tensor.dtype.is_float:
            continue
        if not (site := catalogue.site(name)):
            if LABEL_LAYER.fullmatch(name) or _NEW_HEAD.search(name):
                found.append(Difference(name, tensor))
            else:
                strays.append(name)
            continue
        for target in site.targets:
            unused.pop(target, None)
        old = recipes[site.targets[0]].source
        is_plain = site == Site(site.targets[:1])
        is_resized = old.shape[1:] == tensor.shape[1:] and may_resize(site.targets[0])
        if is_plain and (matrix_shape(old) == matrix_shape(tensor) or is_resized):
            found.append(Difference(name, tensor, old))
        elif placements := fit(site, matrix_shape(tensor), False, catalogue):
            found.append(
                Difference(name, tensor, None, tuple((p, recipes[p.target]) for p in placements))
            )
        else:
            raise MismatchError(
                f"{name} is {shape_text(tensor.shape)} in {tuned.label}, but "
                f"{shape_text(old.shape)} in {base.label}; is that the model that was fine-tuned?"
            )
    missing = [n for n, t in unused.items() if t.dtype.is_float and not BUFFERS.search(n)]
    missing = [name for name in missing if not tie or name not in tie.names]
    blocks = [] if catalogue.components.survey.naming else list(filter(_IN_A_BLOCK.search, missing))
    for names, owner, other in ((strays, tuned, base), (blocks, base, tuned)):
        if names:
            raise MismatchError(
                f"{owner.label} has {counted(len(names), 'tensor')} that {other.label} lacks "
                f"({some(names)}); is one a fine-tune of the other?"
            )
    return found, missing


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Of those that both have, since releases differ in what they write, and where."""

    def flat(config: Mapping[str, Any]) -> dict[str, Any]:
        rope = config.get("rope_parameters") or config.get("rope_scaling")
        rope = rope if isinstance(rope, dict) else {}
        own = {
            key: value
            for key, value in config.items()
            if not key.startswith("rope_") or key == "rope_theta"
        }
        return own | rope | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}

    old, new, changed = flat(old), flat(new), []
    for key in [key for key in new if key in old and not _NO_MATTER.search(key)]:
        if isinstance(old[key], dict) and isinstance(new[key], dict):
            changed += changed_settings(old[key], new[key])
        elif old[key] != new[key]:
            changed.append(key)
    return changed
