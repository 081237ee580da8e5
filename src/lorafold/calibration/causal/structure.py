"""Finds the blocks, the token tables and the head among the modules of a language model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lorafold.calibration.tasks import TextTask
from lorafold.call_log import text_options
from lorafold.deferred import torch, transformers
from lorafold.errors import UnsupportedError


@dataclass(frozen=True, kw_only=True)
class ModelParts:
    """One of transformers' models, with the names of its parameters sorted by when they are used.

    Those of a vision or audio tower are in no list, since text never reaches them.
    """

    root: Any
    blocks: Sequence[Any]  # an encoder's come before its decoder's
    in_block: Sequence[Sequence[str]]
    head: str  # the weight of the language head, or "" for a task that has none
    tables: Sequence[str]  # the head, and the embeddings with a row for each token
    outside: Sequence[str]  # the other ones outside the blocks
    required: Sequence[str]  # those of all these that have no default, as a buffer has

    @staticmethod
    def of(root: Any, task: TextTask, label: str) -> ModelParts:
        """Sorts the parameters of a model, and refuses one that has no blocks or no head."""
        if task is TextTask.EMBEDDING and hasattr(root, "pooler"):
            root.pooler = None  # embeddings do not pass it, and many checkpoints lack it
        config = root.config.get_text_config()
        if task in (TextTask.CLASSIFICATION, TextTask.SCORING) and config.pad_token_id is None:
            config.pad_token_id = -1  # GPT-2 takes no batch without one
        modules = dict(root.named_modules(remove_duplicate=False))
        paths = {module: path for path, module in reversed(modules.items())}
        embedding = root.get_input_embeddings()
        head = root.get_output_embeddings() if task.predicts_tokens else None
        models = [
            f"{p}." for p, m in modules.items() if isinstance(m, transformers.PreTrainedModel)
        ]
        above = [p for p in models if f"{paths.get(embedding)}.".startswith(p)]
        body = max(above, key=len, default="")
        lists = [p for p, m in modules.items() if isinstance(m, torch.nn.ModuleList)]
        others = tuple(p for p in models if p not in (".", *above))
        groups = [[p for p in lists if p.startswith(body) and not p.startswith(others)] or lists]
        if root.config.is_encoder_decoder:
            groups = [[p for p in lists if side in p.split(".")] for side in ("encoder", "decoder")]
        if not any(groups) or (task.predicts_tokens and not isinstance(head, torch.nn.Linear)):
            raise UnsupportedError(
                f"lorafold cannot run text through {label}, since it finds no list of blocks and "
                f"linear head in it; leave out {text_options()}"
            )
        stacks = [
            max(group, key=lambda path: sum(p.numel() for p in modules[path].parameters()))
            for group in filter(None, groups)
        ]
        blocks = [f"{stack}.{number}" for stack in stacks for number in range(len(modules[stack]))]
        towers = tuple(p for p in others if not any(stack.startswith(p) for stack in stacks))
        names = [name for name in root.state_dict() if not name.startswith(towers)]
        tables = [
            f"{path}.weight"
            for path, module in modules.items()
            if module is head
            or (isinstance(module, torch.nn.Embedding) and "token" in path)
            or module is embedding
        ]
        tables = [name for name in tables if name in names]
        learnt = dict(root.named_parameters(remove_duplicate=False))
        stacked = tuple(f"{stack}." for stack in stacks)
        needed = body if task is TextTask.CAUSAL else ""  # other heads have layers of their own
        return ModelParts(
            root=root.eval(),
            blocks=[modules[path] for path in blocks],
            in_block=[[name for name in names if name.startswith(f"{path}.")] for path in blocks],
            head="" if head is None else f"{paths[head]}.weight",
            tables=tables,
            outside=[n for n in names if n not in tables and not n.startswith(stacked)],
            required=[n for n in names if n in learnt and (n.startswith(needed) or n in tables)],
        )

    def assign(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """Makes the values a parameter or a buffer of the model, and returns that."""
        path, _, attribute = name.rpartition(".")
        module = self.root.get_submodule(path)
        old = getattr(module, attribute)
        if isinstance(old, torch.nn.Parameter):
            values = torch.nn.Parameter(values, requires_grad=False)
        elif not old.is_floating_point():
            values = values.to(old.dtype)
        setattr(module, attribute, values)
        return values

    def slow_down_rope(self, factors: torch.Tensor) -> None:
        """Divides RoPE's frequencies by llama.cpp's factors, unless the config scales them."""
        for module in self.root.modules():
            frequencies = getattr(module, "inv_freq", None)
            is_plain = getattr(module, "rope_type", None) == "default"
            if is_plain and frequencies is not None and frequencies.shape == factors.shape:
                module.inv_freq = frequencies / factors
