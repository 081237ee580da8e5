"""FramePack, whose one layout has diffusers' names for HunyuanVideo."""

from dataclasses import replace

from lorafold.architectures import hunyuan_video
from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.name_tables import unchanged

_OWN = """
    clean_x_embedder.proj clean_x_embedder.proj_2x clean_x_embedder.proj_4x
    image_projection.up image_projection.down
"""
_PARENT = hunyuan_video.NAME_TABLE
_NAMES = [
    *dict.fromkeys(part for mapping in _PARENT.mappings for part in mapping.parts),
    *_OWN.split(),
]
NAME_TABLE = replace(
    _PARENT,
    title="FramePack",
    mappings=list(map(unchanged, _NAMES)),
    traits=replace(_PARENT.traits, borrows_names=True),
    cautions={},
    spellings={},
    doubt="",
    models=("FramePack", "HunyuanVideo"),
)


ARCHITECTURE = Architecture(name_table=NAME_TABLE, recognises=hunyuan_video.ARCHITECTURE.recognises)
