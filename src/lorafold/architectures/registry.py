"""The list of model families. A new family is one file beside this one, and one entry here."""

from lorafold.architectures import (
    auraflow,
    bart,
    bert,
    chroma,
    cosmos,
    flux,
    flux2,
    flux3,
    framepack,
    gemma,
    generic,
    gpt2,
    hidream,
    hunyuan_video,
    ideogram4,
    krea2,
    llama,
    ltx,
    ltx2,
    lumina2,
    minimax_h3,
    nomic_bert,
    olmo,
    phi,
    pixart,
    qwen,
    qwen_image,
    qwen_image21,
    rwkv,
    sd3,
    t5,
    unet,
    vit,
    wan,
    z_image,
)
from lorafold.architectures.core.architecture import Architecture, ModelType

ARCHITECTURES: tuple[Architecture, ...] = (
    # Models of transformers.
    llama.ARCHITECTURE,
    qwen.ARCHITECTURE,
    phi.ARCHITECTURE,
    gemma.ARCHITECTURE,
    olmo.ARCHITECTURE,
    gpt2.ARCHITECTURE,
    bert.ARCHITECTURE,
    vit.ARCHITECTURE,
    nomic_bert.ARCHITECTURE,
    t5.ARCHITECTURE,
    bart.ARCHITECTURE,
    rwkv.ARCHITECTURE,
    # Diffusion models. Where several fit equally and agree on each module, messages name the first.
    unet.ARCHITECTURE,
    flux.ARCHITECTURE,
    sd3.ARCHITECTURE,
    wan.ARCHITECTURE,
    pixart.ARCHITECTURE,
    qwen_image.ARCHITECTURE,
    chroma.ARCHITECTURE,
    flux2.ARCHITECTURE,
    flux3.ARCHITECTURE,
    hunyuan_video.ARCHITECTURE,
    framepack.ARCHITECTURE,
    auraflow.ARCHITECTURE,
    hidream.ARCHITECTURE,
    qwen_image21.ARCHITECTURE,
    z_image.ARCHITECTURE,
    lumina2.ARCHITECTURE,
    ideogram4.ARCHITECTURE,
    cosmos.ARCHITECTURE,
    krea2.ARCHITECTURE,
    minimax_h3.ARCHITECTURE,
    ltx.ARCHITECTURE,
    ltx2.ARCHITECTURE,
    # What many families share, and the models that have no file of their own.
    generic.ARCHITECTURE,
)

_ORDINARY = ModelType()


def model_type_named(name: str) -> ModelType:
    """Returns what is known about a config's `model_type`, or the defaults if no family has it."""
    return next((a.model_types[name] for a in ARCHITECTURES if name in a.model_types), _ORDINARY)
