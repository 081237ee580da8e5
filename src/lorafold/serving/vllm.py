"""States what vLLM loads, refuses what lies outside that, and says how to serve the rest.

`vllm_classes.json` has the model classes that take LoRA, each with these traits: the names of the
tables that it can adapt, `stacks` if it reads PEFT's stacked experts unasked, and `multimodal`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.resources import files
from typing import Any

from lorafold.adapters.adapter import Adapter, Module, Orientation, Ranks, ScaleSettings
from lorafold.adapters.families import detect_layout
from lorafold.adapters.files import PEFT_PREFIX
from lorafold.architectures.core.layer_kinds import is_token_embedding
from lorafold.errors import UnsupportedError
from lorafold.matching.names import WeightIndex
from lorafold.models.model import Model
from lorafold.wording import counted, some

VERSION = "0.33.0"  # whose source these rules follow
RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values of --max-lora-rank
DEFAULT_RANK = 16
_HEAD = re.compile(r"(score|classifier)\.(weight|bias)")  # the one module that may be whole
_TOWER = re.compile(r"vision|visual|audio|multi_?modal|mm_projector")
_DIFFUSION = re.compile(r"lora_(unet|te\d?)_|(unet|diffusion_model)\.")
_MERGE = "merge the adapter and serve the merged model"


@dataclass(frozen=True, kw_only=True)
class Serving:
    """How to serve the result."""

    runtime: str
    runtime_version: str  # the release whose source the result was checked against
    base: str | None
    architecture: str | None  # the base's class, if it is known
    is_supported: bool | None  # whether that release has LoRA for the class; None if it is unknown
    max_lora_rank: int
    arguments: tuple[str, ...]  # of `vllm serve`, beside the base and --lora-modules


def require_language_model(adapter: Adapter) -> None:
    """Refuses an adapter whose names show that it is for a diffusion model."""
    has_table = not adapter.training.task and detect_layout(adapter).name_table
    if has_table or any(map(_DIFFUSION.match, adapter.checkpoint.tensors)):
        raise UnsupportedError(
            f"{adapter.label} has the names of a diffusion model's adapter, which vLLM's LoRA "
            "loader does not take; use --to diffusers or --to comfy, without --for. If it is for a "
            "language model, first convert it with --to peft and --base alone"
        )


def rank_limit(rank: int) -> int:
    """Returns the least `--max-lora-rank` that holds a rank, but not less than vLLM's default."""
    return next((own for own in RANKS if own >= max(rank, DEFAULT_RANK)), RANKS[-1])


@cache
def _classes() -> dict[str, str]:
    classes: dict[str, str] = json.loads((files(__package__) / "vllm_classes.json").read_bytes())
    return classes


class VllmCheck:
    """A PEFT adapter, whose factors may still be to come, as vLLM would see it on a base."""

    def __init__(self, adapter: Adapter, base: Model | None) -> None:
        self._adapter, self._base = adapter, base
        self._architecture = (base and base.architecture) or adapter.training.model_class
        traits = _classes().get(self._architecture or "")
        self._traits = None if traits is None else traits.split()
        self._layers = [module for module in adapter.modules if module.has_factors]

    def servable(self, rank: int) -> Adapter:
        """Returns the adapter with a config that vLLM accepts, given its highest rank.

        Raises one `UnsupportedError` that names every part that cannot be served.
        """
        obstacles = [*self._whole_tensors(), *self._odd_modules(), *self._odd_tables()]
        if rank > RANKS[-1]:
            obstacles.append(f"its rank of {rank}, above vLLM's highest (pass --rank {RANKS[-1]})")
        if not self._layers and not obstacles:
            obstacles.append(f"an adapter with no low-rank module ({_MERGE})")
        if obstacles:
            raise UnsupportedError(
                f"{self._adapter.label}: vLLM cannot serve {'; nor '.join(obstacles)}"
            )
        return replace(self._adapter, plan_resized=partial(_plan_for_vllm, self._adapter))

    def serving(self, rank: int) -> Serving:
        """Returns the settings that a server needs for the adapter at its final rank."""
        limit = rank_limit(rank)
        arguments = ["--enable-lora", "--max-lora-rank", str(limit)]
        arguments += ["--enable-mixed-moe-lora-format"] * self._needs_mixed_format
        arguments += ["--enable-tower-connector-lora"] * bool(self._towers)
        if labels := next((r.tensor.shape[0] for r in self._adapter.replacements), None):
            arguments += ["--max-lora-cls-labels", str(labels)]
        return Serving(
            runtime="vllm",
            runtime_version=VERSION,
            base=self._base.label if self._base else self._adapter.training.base,
            architecture=self._architecture,
            is_supported=self._traits is not None if self._architecture else None,
            max_lora_rank=limit,
            arguments=tuple(arguments),
        )

    def warnings(self) -> Iterator[str]:
        """Yields what depends on the server or on the model's class, and not on the files."""
        if not self._architecture:
            yield (
                "the base's class is unknown, so lorafold could not check that vLLM can adapt its "
                "layers; pass --base"
            )
        elif self._traits is None:
            yield (
                f"vLLM {VERSION} has no LoRA support of its own for {self._architecture}; unless "
                f"your version has it, {_MERGE}"
            )
        if self._adapter.replacements:
            yield "vLLM loads the saved head only if it runs the base as a classifier"
        if self._needs_mixed_format:
            yield (
                "the experts are stacked, so vLLM needs --enable-mixed-moe-lora-format, and "
                "is_3d_lora_weight set to true for this adapter"
            )
        if self._towers:
            yield (
                f"vLLM ignores {some(self._towers)} without --enable-tower-connector-lora, which "
                f"only some models take; to be sure of them, {_MERGE}"
            )
        is_headless = any(module.name.startswith("layers.") for module in self._layers)
        if is_headless and (self._architecture or "").endswith("ForCausalLM"):
            yield (
                "the adapter was trained on the model without its head, so vLLM applies it only "
                "with --runner pooling, and otherwise ignores it"
            )

    @property
    def _needs_mixed_format(self) -> bool:
        return any(m.experts for m in self._layers) and "stacks" not in (self._traits or ())

    @property
    def _towers(self) -> list[str]:
        return [module.name for module in self._layers if _TOWER.search(module.name)]

    def _whole_tensors(self) -> Iterator[str]:
        wholes = [
            own
            for own in self._adapter.replacements
            if not _HEAD.fullmatch(own.tensor.name.removeprefix(PEFT_PREFIX))
        ]
        grown = [
            own.parameter for own in wholes if self._has_more_rows(own.parameter, own.tensor.shape)
        ]
        if grown:
            yield f"the added tokens in {some(grown)} ({_MERGE})"
        others = list(dict.fromkeys(own.parameter for own in wholes if own.parameter not in grown))
        if tables := [n for n in others if is_token_embedding(n) or n.endswith("lm_head.weight")]:
            remedy = "pass --tables reduce to make low-rank updates of them"
            if not self._base:
                remedy = "pass --base, so that they can be dropped or reduced"
            if any(map(self._cannot_adapt, (name.removesuffix(".weight") for name in tables))):
                remedy = "leave them out with --skip"
            yield f"the saved embeddings or heads {some(tables)} ({remedy}, or {_MERGE})"
        if rest := [name for name in others if name not in tables]:
            count = counted(len(rest), "tensor")
            yield f"{count} saved whole, {some(rest)} (leave them out with --skip, or {_MERGE})"

    def _has_more_rows(self, parameter: str, shape: tuple[int, ...]) -> bool:
        """Says whether a table has more tokens than the base. A tied head is not stored there."""
        if not self._base or not (is_token_embedding(parameter) or "lm_head" in parameter):
            return False
        name = WeightIndex(self._base.weights, self._base.label, self._base).name(parameter)
        stored = self._base.weights.get(name or "")
        rows = stored.shape[0] if stored else self._base.setting("vocab_size")
        return isinstance(rows, int) and shape[0] > rows

    def _odd_modules(self) -> Iterator[str]:
        skip = f"leave them out with --skip, or {_MERGE}"
        if biases := [m.name for m in self._adapter.modules if "bias" in m.tensors]:
            yield f"the trained biases {some(biases)} (pass --skip '\\.bias$', or {_MERGE})"
        if odd := [m.name for m in self._layers if not m.experts and not _is_linear_or_table(m)]:
            yield f"factors for {some(odd)}, which are not linear layers ({skip})"
        stacks = {module.name: module for module in self._layers if module.experts}
        if lone := [name for name in stacks if not _is_in_pair(name, stacks)]:
            yield (
                f"the experts in {some(lone)}, since it needs factors for both gate_up_proj and "
                f"down_proj of a layer, from inputs to outputs ({skip})"
            )

    def _odd_tables(self) -> Iterator[str]:
        tables = [module.name for module in self._layers if module.is_token_table]
        if odd := list(filter(self._cannot_adapt, tables)):
            model = self._architecture or "this model"
            yield f"factors for {some(odd)} on {model} (leave them out with --skip, or {_MERGE})"

    def _cannot_adapt(self, table: str) -> bool:
        """A multimodal class takes the tables of its language model, which are not listed."""
        is_listed = self._traits is not None and "multimodal" not in self._traits
        known = self._traits if is_listed else ["embed_tokens", "wte", "lm_head"]
        return table.rpartition(".")[2] not in (known or ())


def _is_linear_or_table(module: Module) -> bool:
    if module.orientation is Orientation.TRANSPOSED:
        return module.is_token_table
    is_flat = len(module.tensors["down"].shape) == 2
    return (
        is_flat
        and module.parameter.endswith(".weight")
        and ".base_layer" not in module.tensors["up"].name
    )


def _is_in_pair(name: str, stacks: Mapping[str, Module]) -> bool:
    owner = name.rpartition(".")[0]
    widening, narrowing = (stacks.get(f"{owner}.{role}_proj") for role in ("gate_up", "down"))
    if not (widening and narrowing and owner.endswith(".experts")):
        return False
    outs, ins = narrowing.update.shape
    return widening.update.shape == (2 * ins, outs)


def _plan_for_vllm(source: Adapter, adapter: Adapter, ranks: Ranks, uniform: bool) -> ScaleSettings:
    """Clears the fields that vLLM refuses, which by now describe nothing that is in the file."""
    settings = source.plan_resized(adapter, ranks, uniform)
    heads = sorted({own.parameter.partition(".")[0] for own in adapter.replacements})
    fields: dict[str, Any] = {
        "target_modules": [module.name for module in ranks],
        **(settings.config or {}),
        "bias": "none",
        "modules_to_save": heads or None,
        "init_lora_weights": True,
    }
    return replace(settings, config=fields)
