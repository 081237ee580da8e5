"""Takes a state dict out of the training checkpoint around it, and puts a new one back."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from lorafold import limits
from lorafold.errors import InputError
from lorafold.storage.archives.unpickling import ForeignObject, TensorRecord
from lorafold.storage.shards import Envelope
from lorafold.wording import some

# The keys under which trainers save a state dict, in the order in which they are tried.
WRAPPERS = ("state_dict", "model", "model_state_dict", "module", "net", "network", "params")
_ATOMS = (str, bytes, int, float, bool, type(None))


def unwrap(root: object, label: str) -> tuple[dict[str, TensorRecord], Envelope, tuple[str, ...]]:
    """Splits an unpickled archive into its weights, its `Envelope` and the names of all the rest.

    The envelope keeps the plain values around the weights. The rest, such as an optimiser's tensors
    or a trainer's objects, cannot be written again.
    """
    if not isinstance(root, dict):
        raise InputError(
            f"{label} holds a pickled {type(root).__name__}, not a state dict; "
            "save model.state_dict() instead"
        )
    path = _path_to_weights(root, label)
    state = root
    for key in path:
        state = state[key]
    records = {k: v for k, v in state.items() if isinstance(k, str) and isinstance(v, TensorRecord)}
    for key, value in state.items():
        if isinstance(value, ForeignObject) and "._rebuild" in type(value).__name__:
            raise InputError(
                f"{label}: {key} is a sparse, quantised or meta tensor; save the model with plain "
                "tensors"
            )
    kept: list[str] = []
    left_out: list[str] = []
    known_plain: dict[int, bool] = {}

    def prune(entries: dict[Any, Any], above: tuple[str, ...]) -> dict[Any, Any]:
        pruned: dict[Any, Any] = OrderedDict() if isinstance(entries, OrderedDict) else {}
        if (versions := getattr(entries, "_metadata", None)) and _is_plain(versions, known_plain):
            vars(pruned)["_metadata"] = versions
        for key, value in entries.items():
            here = (*above, key)
            name = ".".join(map(str, here))
            if entries is state and key in records:
                pruned[key] = None
            elif here == path[: len(here)]:
                pruned[key] = prune(value, here)
            elif _is_plain(key, known_plain) and _is_plain(value, known_plain):
                pruned[key] = value
                kept.append(name)
            elif not above and isinstance(value, dict) and key in ("meta", "hyper_parameters"):
                pruned[key] = prune(value, here)
            else:
                left_out.append(name)
        return pruned

    envelope = Envelope(prune(root, ()), path, frozenset(records), tuple(kept))
    return records, envelope, tuple(left_out)


def _path_to_weights(entries: dict[Any, Any], label: str, depth: int = 0) -> tuple[str, ...]:
    """Returns the keys that lead to the state dict, and refuses to choose among several."""
    if depth < 3:
        inner = [key for key, value in entries.items() if _holds_weights(value, 2)]
        for key in WRAPPERS:
            if key in inner:
                return (key, *_path_to_weights(entries[key], label, depth + 1))
        if inner and not _holds_weights(entries, 1):
            if len(inner) > 1:
                raise InputError(
                    f"{label} holds several sets of tensors ({some(list(map(str, inner)))}); "
                    "save the one that you mean under 'state_dict'"
                )
            return (inner[0], *_path_to_weights(entries[inner[0]], label, depth + 1))
    return ()


def _holds_weights(value: object, depth: int) -> bool:
    """Returns whether a value is a dict with a tensor in it, at most `depth` levels down."""
    return isinstance(value, dict) and any(
        isinstance(key, str)
        and (isinstance(item, TensorRecord) or (depth > 1 and _holds_weights(item, depth - 1)))
        for key, item in value.items()
    )


def _is_plain(value: object, known_plain: dict[int, bool], depth: int = 0) -> bool:
    """Returns whether a value is made only of types that torch's restricted loader reads.

    `known_plain` holds the answers so far by `id`, which ends cycles and avoids repeated work.
    """
    if type(value) in _ATOMS:
        return True
    if id(value) not in known_plain:
        known_plain[id(value)] = False
        if depth < limits.NESTING and type(value) in (dict, OrderedDict, list, tuple, set):
            assert isinstance(value, dict | list | tuple | set)
            items = [*value, *value.values()] if isinstance(value, dict) else list(value)
            items += getattr(value, "__dict__", {}).values()
            known_plain[id(value)] = all(_is_plain(item, known_plain, depth + 1) for item in items)
    return known_plain[id(value)]


def wrap(tensors: Mapping[str, object], envelope: Envelope | None) -> dict[Any, Any]:
    """Returns the object to pickle: a copy of the envelope with these tensors as its state dict."""
    if envelope is None:
        return dict(tensors)
    root = state = copy.deepcopy(envelope.root)
    for key in envelope.path:
        state = state[key]
    for key in envelope.tensor_keys - tensors.keys():
        del state[key]
    state.update(tensors)
    return root
