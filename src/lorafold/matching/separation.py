"""Keeps an adapter's two denoisers, or its text encoders, from being merged into one model."""

from __future__ import annotations

from collections.abc import Iterable

from lorafold.architectures.core.components import DENOISERS, is_encoder, module_path_of, prefix_of
from lorafold.call_log import offered
from lorafold.errors import MismatchError
from lorafold.matching.modules import MatchedModule


def require_apart(matches: Iterable[MatchedModule]) -> None:
    """Refuses where two components of one adapter were matched to one component of the base."""
    seen: dict[tuple[str, bool], tuple[str, str]] = {}
    for match in matches:
        parameter, target = match.module.parameter, match.targets[0]
        if not (prefix := prefix_of(parameter)):
            continue
        component = module_path_of(parameter).component
        if not is_encoder(component) and component not in DENOISERS:
            continue
        # A model may hold its components under a prefix of its own.
        place = prefix if prefix in target else prefix_of(target)
        first, first_prefix = seen.setdefault((place, is_encoder(component)), (component, prefix))
        if first != component and first_prefix != prefix:
            choices = " or ".join(offered(f"--only '^{name}$'") for name in (first, component))
            raise MismatchError(
                f"{match.module.origin} adapts both {first} and {component}, and the base has only "
                f"one model for the two; choose the one that it is, with {choices}"
            )
