"""Lists the layers of FramePack, whose one layout has diffusers' names for HunyuanVideo."""

from dataclasses import replace

from lorafold.architectures import hunyuan_video
from lorafold.architectures.core.name_tables import Naming, Shapes, unchanged

_OWN = """
    clean_x_embedder.proj clean_x_embedder.proj_2x clean_x_embedder.proj_4x
    image_projection.up image_projection.down
"""
_PARENT = hunyuan_video.naming({}, False)
_NAMES = [*dict.fromkeys(part for link in _PARENT.links for part in link.parts), *_OWN.split()]
_NAMING = replace(
    _PARENT,
    title="FramePack",
    links=list(map(unchanged, _NAMES)),
    traits=replace(_PARENT.traits, borrows_names=True),
    cautions={},
    doubt="",
    models=("FramePack", "HunyuanVideo"),
)

recognises = hunyuan_video.recognises


def naming(shapes: Shapes, is_whole: bool) -> Naming:
    return _NAMING
