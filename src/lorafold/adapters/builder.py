"""Helps a dialect's writer to build an adapter whose keys are settled before its factors exist."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lorafold.adapters.adapter import Adapter, TrainingInfo
from lorafold.adapters.files import AdapterFiles
from lorafold.adapters.packings import Packing
from lorafold.adapters.sums import FullRankSum, Term, sum_of
from lorafold.adapters.weight_updates import WeightUpdate, common_dtype
from lorafold.architectures.core.name_tables import NameTable
from lorafold.deferred import torch
from lorafold.errors import UnsupportedError
from lorafold.linalg.precision import Precision
from lorafold.methods.dense import DenseUpdate
from lorafold.methods.lora import Lora
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.transforms import ADDITION
from lorafold.methods.updates import LowRankUpdate, Update
from lorafold.methods.views import transposed
from lorafold.models.model import Model
from lorafold.quantisation.rounding import cast_checked
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import FLOAT32, DType
from lorafold.storage.files import File
from lorafold.storage.shards import GgufEntry, Shard
from lorafold.storage.sources import in_memory
from lorafold.storage.spill import Spill
from lorafold.storage.tensors import LazyTensor, MetaTensor

AS_PLAIN_LORA = "pass --rank or --max-error to turn it into plain LoRA"
LEAST_SCALE = 1e-30  # a smaller one might round to an alpha of 0
_BUNDLE = "bundle_emb.safetensors"


@dataclass(kw_only=True)
class AdapterBuilder:
    """The tensors and settings of a new adapter, as a dialect's writer collects them.

    Low-rank factors are only placeholders here. `resizing` chooses their ranks and computes them.
    """

    label: str
    target: str
    name_table: NameTable | None
    reduces: bool  # whether ranks will be lowered, so that an update need not be held exactly
    spill: Spill  # keeps the whole tensors that are computed
    training: TrainingInfo = field(default_factory=TrainingInfo)
    metadata: dict[str, str] = field(default_factory=dict)
    bundled: Mapping[str, LazyTensor] = field(default_factory=dict)
    is_one_file: bool = False
    base: Model | None = None
    header: dict[str, GgufEntry] | None = None
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    _updates: dict[str, Update] = field(default_factory=dict)  # by the key of `up`

    def refusal(self, what: str, remedy: str) -> UnsupportedError:
        """Returns the error for something that the output dialect cannot hold."""
        return UnsupportedError(f"{self.label}: --to {self.target} cannot hold {what}; {remedy}")

    def put(self, key: str, tensor: LazyTensor | torch.Tensor) -> None:
        """Adds a tensor under a key, and refuses a key that is taken."""
        if key in self.tensors:
            raise self.refusal(f"two tensors as {key}", "take one component at a time, with --only")
        self.tensors[key] = (
            replace(tensor, name=key) if isinstance(tensor, LazyTensor) else in_memory(key, tensor)
        )

    def pair(
        self,
        change: WeightUpdate,
        down: str,
        up: str,
        scale: float,
        is_transposed: bool = False,
        transposed_factors: tuple[str, ...] = (),
    ) -> int:
        """Adds placeholders for the two factors of an update, and returns their rank.

        `down` and `up` are the keys. The product of the factors, times `scale`, will be the update.
        """
        if change.in_stack:
            what = f"the stacked experts of {change.in_stack.stack}"
            raise self.refusal(what, "use --to peft, or leave them out with --skip")
        terms = [replace(term, scale=term.scale / scale) for term in change.terms]
        update, shape = sum_of(terms, change.matrix), change.shape
        if not isinstance(update, LowRankUpdate) and not self.reduces:
            kind = next(t.update.kind for t in terms if not isinstance(t.update, LowRankUpdate))
            raise self.refusal(f"{change.module_path.module} as {kind}", AS_PLAIN_LORA)
        if is_transposed:
            update, shape = transposed(update), shape[::-1]
        rank, dtype = max(1, update.rank or 0), self._dtype(change, terms)
        shapes = Packing().factor_shapes(shape, rank, transposed_factors)
        for role, key in {"down": down, "up": up}.items():
            self.put(key, MetaTensor(dtype, shapes[role], key, self.label))
        self._updates[up] = update
        return rank

    def refuse_dora(self, change: WeightUpdate) -> None:
        """Raises `UnsupportedError` if the update still has DoRA's magnitudes."""
        if any(term.module and term.module.dora for term in change.terms):
            what = f"the DoRA of {change.module_path.module}"
            raise self.refusal(what, f"with --base, {AS_PLAIN_LORA}")

    def whole(self, change: WeightUpdate, key: str, scale: float = 1.0) -> None:
        """Adds an update as one dense tensor, which its loader will multiply by `scale`."""
        if change.is_of_unknown_role:
            raise self.refusal(
                f"{change.sources[0].parameter}, a tensor of unknown role",
                "if it is a new value for a parameter, pass --base; or leave it out with --skip",
            )
        terms = [replace(term, scale=term.scale / scale) for term in change.terms]
        first, (height, _) = terms[0], change.matrix
        if change.replaces and sum(term.height for term in terms) != height:
            raise self.refusal(
                f"a new value for only some rows of {change.name}", "merge it instead"
            )
        is_as_stored = len(terms) == 1 and first.scale == 1 and first.is_all_of(height)
        if is_as_stored and isinstance(first.update, DenseUpdate):
            stored = first.update.values.stored
            if stored.shape == change.shape and not first.update.values.transposed:
                self.put(key, stored)
                return
        values = FullRankSum(tuple(terms), change.matrix).to_dense(
            Precision(change.dtype.name == "float64")
        )
        rounded = cast_checked(values, self._dtype(change, terms), key).view(change.shape)
        self.put(key, self.spill.put(key, rounded))

    def put_scaled(self, key: str, tensor: LazyTensor, scale: float) -> None:
        """Stores a tensor times `scale`, in float32 or wider so as not to round it again."""
        values = LazyMatrix.of(tensor).load(Precision(double=True)).mul_(scale)
        dtype = common_dtype([tensor.dtype, FLOAT32])
        self.put(key, self.spill.put(key, cast_checked(values, dtype, key).view(tensor.shape)))

    def magnitudes(self, change: WeightUpdate) -> torch.Tensor | None:
        """Returns DoRA's magnitude for each row of the weight, or None if there is no DoRA.

        It refuses a DoRA that does not have one magnitude for every row.
        """
        owners = [(t, t.module.dora) for t in change.terms if t.module and t.module.dora]
        if not owners:
            return None
        is_whole = len(owners) == len(change.terms) and not change.is_embedding
        if (
            not is_whole
            or sum(t.height for t in change.terms) != change.shape[0]
            or any(m.axis for _, m in owners)
        ):
            self.refuse_dora(change)
        terms = tuple(Term(DenseUpdate(dora.magnitudes), 1, term.rows) for term, dora in owners)
        dtype = common_dtype(dora.magnitudes.stored.dtype for _, dora in owners)
        return (
            FullRankSum(terms, (change.shape[0], 1))
            .to_dense(Precision(double=True))
            .to(dtype.native)[:, 0]
        )

    def read_as(
        self, read: Callable[[AdapterFiles], Adapter], name: str, config: File | None = None
    ) -> Adapter:
        """Returns the finished adapter, as the dialect's own reader reads it.

        That makes sure that what is written means what it is read as. `name` is the file's name.
        """
        # An input's one alpha for all modules is in the factors or the alpha tensors by now.
        metadata = {"format": "pt"} | {k: v for k, v in self.metadata.items() if k != "alpha"}
        shards = [Shard(name, self.tensors, metadata=metadata, header=self.header)]
        if self.bundled and self.is_one_file:
            raise self.refusal(
                "bundled embeddings in its one file",
                f"write a folder, which gets a {_BUNDLE}, or pass --skip bundle_emb",
            )
        shards += [Shard(_BUNDLE, dict(self.bundled))] if self.bundled else []
        adapter = read(AdapterFiles(Checkpoint(self.label, tuple(shards[:1])), config=config))
        modules = tuple(
            replace(m, update=self._updates[m.tensors["up"].name], transform=ADDITION)
            if isinstance(m.tensors.get("up"), MetaTensor)
            else m
            for m in adapter.modules
        )
        checkpoint = Checkpoint(self.label, tuple(shards))
        return replace(
            adapter, checkpoint=checkpoint, modules=modules, warnings=tuple(self.warnings)
        )

    def _dtype(self, change: WeightUpdate, terms: Sequence[Term]) -> DType:
        """Returns the type to store: float32 for computed values, so as to round only once."""
        is_copied = all(
            term.update.kind in (Lora.kind, DenseUpdate.kind)
            and abs(math.frexp(term.scale)[0]) in (0, 0.5)
            for term in terms
        )
        is_copied = is_copied and (
            len(terms) == 1 or terms[0].update.kind == Lora.kind or change.replaces
        )
        return change.dtype if is_copied or self.reduces else common_dtype([change.dtype, FLOAT32])


def own_scale(change: WeightUpdate) -> float:
    """Returns the scale to store with an update so that its factors change as little as can be."""
    return next((abs(term.scale) for term in change.terms if abs(term.scale) > LEAST_SCALE), 1.0)
