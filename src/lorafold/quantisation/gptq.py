"""The codec for GPTQ."""

from collections.abc import Mapping
from typing import Any

from lorafold.quantisation.base import Found
from lorafold.storage.checkpoints import Checkpoint


def find(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Found:
    """Finds the weights that are stored in this format."""
    return Found()
