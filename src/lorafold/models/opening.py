"""Opens a model as the weights that it stands for."""

from __future__ import annotations

from lorafold.models.decoding import decoded
from lorafold.models.model import Model, model_of
from lorafold.storage.checkpoints import WEIGHTS_NAMES
from lorafold.storage.hub import HubAccess
from lorafold.storage.pipelines import open_weights
from lorafold.storage.sources import Source


def open_model(source: Source, access: HubAccess, preferred: str | None = None) -> Model:
    """Opens a file, folder, pipeline, Hub reference or state dict as a model of lazy weights.

    Quantised weights read as float32. `preferred` is the name of the weights file to take from a
    folder that has several.
    """
    names = (preferred, *WEIGHTS_NAMES) if preferred else WEIGHTS_NAMES
    return decoded(model_of(open_weights(source, access, names)))
