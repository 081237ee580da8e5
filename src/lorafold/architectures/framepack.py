"""Lists the layers of FramePack, whose one layout has diffusers' names for HunyuanVideo."""

from dataclasses import replace

from lorafold.architectures import hunyuan_video
from lorafold.architectures.core.name_tables import NameTable, Shapes, unchanged

_OWN = """
    clean_x_embedder.proj clean_x_embedder.proj_2x clean_x_embedder.proj_4x
    image_projection.up image_projection.down
"""
_PARENT = hunyuan_video.name_table({}, False)
_NAMES = [
    *dict.fromkeys(part for mapping in _PARENT.mappings for part in mapping.parts),
    *_OWN.split(),
]
_NAME_TABLE = replace(
    _PARENT,
    title="FramePack",
    mappings=list(map(unchanged, _NAMES)),
    traits=replace(_PARENT.traits, borrows_names=True),
    cautions={},
    doubt="",
    models=("FramePack", "HunyuanVideo"),
)

recognises = hunyuan_video.recognises


def name_table(shapes: Shapes, is_whole: bool) -> NameTable:
    return _NAME_TABLE
