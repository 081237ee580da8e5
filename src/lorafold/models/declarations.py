"""Finds what a diffusion model's config and header say that it is."""

from __future__ import annotations

from lorafold.architectures.core.components import SECOND_DENOISERS
from lorafold.architectures.core.declarations import Declarations
from lorafold.models.model import Model, model_of
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.pipelines import WholePipeline

HEADER_KEYS = ("ss_base_model_version", "modelspec.architecture", "ss_network_module")
_DENOISER_FOLDERS = ("transformer", "unet", "prior", *SECOND_DENOISERS)


def declared_in(model: Model) -> Declarations:
    """Returns the class of a diffusers model or of a pipeline's denoiser, and header notes."""
    config, checkpoint = model.config, (model.stored or model).checkpoint
    if isinstance(checkpoint, WholePipeline):
        parts = filter(None, map(checkpoint.components.get, _DENOISER_FOLDERS))
        config = next((model_of(part).config for part in parts), {})
    name = config.get("_class_name")
    return Declarations(name if isinstance(name, str) else None, header_notes(checkpoint))


def header_notes(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Returns the entries in which trainers and GGUF converters name a file's model."""
    notes = [*map(checkpoint.metadata.get, HEADER_KEYS)]
    notes.append(checkpoint.gguf_field("general.architecture"))
    return tuple(note for note in notes if isinstance(note, str) and note)
