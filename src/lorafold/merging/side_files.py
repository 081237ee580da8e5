"""The files that go beside merged weights: the base's, under what was trained with the adapters."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from lorafold.adapters import companions
from lorafold.adapters.adapter import Adapter
from lorafold.adapters.companions import VALUE_HEADS
from lorafold.errors import MismatchError
from lorafold.models.model import Model
from lorafold.models.tokenizers import (
    OVERRIDING,
    is_tokenizer_file,
    tokenizer_files,
    with_tokenizer,
)
from lorafold.storage.checkpoints import is_model_file
from lorafold.storage.files import File
from lorafold.wording import some

# The same model in another format or precision, which would keep the weights before the merge.
_COPY = re.compile(
    r"^((pytorch|tf|flax|rust|diffusion_pytorch|openvino)_)?model(_fsdp)?\b"
    r"|^(consolidated|original|metal)"
    r"|onnx|gguf|openvino|coreml|\.(h5|msgpack|ot|tflite|nemo|keras|pb|mlmodel)$"
)
_QUANTISATION = re.compile(r"(hf_)?quant(ize|ization)?_config\.json|recipe\.yaml")


@dataclass(frozen=True)
class SideFiles:
    """The files of a merged model's folder, other than its weights, by name."""

    of_base: Mapping[str, File]
    merged: Mapping[str, File]

    @property
    def from_adapters(self) -> list[str]:
        """The names of the files that come from an adapter, and not from the base."""
        labels = {file.label for file in self.of_base.values()}
        return [name for name, file in self.merged.items() if file.label not in labels]

    def require_loadable(self) -> None:
        """Refuses, before anything is copied, a file that the model's loader could not read."""
        for name, file in self.merged.items():
            if is_model_file(name):
                file.require_loadable()


def side_files(
    model: Model, adapters: Sequence[Adapter], is_requantised: bool = False
) -> SideFiles:
    """Lays the adapters' files over the base's. Where several adapters have one, the first wins.

    With `is_requantised`, the files that describe the base's own quantisation are left out.
    """
    files, dropped = model.checkpoint.side_files()
    files = {n: f for n, f in files.items() if not (is_requantised and _QUANTISATION.fullmatch(n))}
    heads = {n: f for n in dropped if n in VALUE_HEADS and (f := model.checkpoint.beside(n))}
    files = of_base = files | heads
    is_language_gguf = model.checkpoint.is_gguf and "token_embd.weight" in model.weights
    if model.is_pipeline or not (model.config or is_language_gguf):
        return SideFiles(of_base, files)
    for adapter in reversed(adapters):
        own = companions.carried_files(adapter.checkpoint)
        own = {n: f for n, f in own.items() if not is_tokenizer_file(n)}
        files = _without_modules(files, own) | own
    return SideFiles(of_base, with_tokenizer(files, _trained_tokenizer(adapters)))


def dropped_weights_warnings(model: Model, adapters: Sequence[Adapter]) -> Iterator[str]:
    """Names the weights in a base's folder that are left out, and may be more than copies of it."""
    checkpoint = model.checkpoint
    known = {*VALUE_HEADS, *(shard.name.partition(".")[0] for shard in checkpoint.shards)}
    names = [] if model.is_pipeline else checkpoint.side_files()[1]
    names = [n for n in names if not known & {n, n.partition(".")[0]} and not _COPY.search(n)]
    names = [name for name in names if not companions.TRAINER_STATE.match(f"{name}/")]
    sources = [adapter.checkpoint for adapter in adapters]
    if any({*s.paths} & {*checkpoint.paths} or s.location is checkpoint.location for s in sources):
        names = [name for name in names if not name.startswith(("adapter_", "non_lora_"))]
    if names:
        yield (
            f"{checkpoint.label} also holds {some(names, 8)}, which the result lacks; copy over "
            "what is a further part of the model, and not a copy of its old weights"
        )


def _without_modules(files: Mapping[str, File], own: Mapping[str, File]) -> dict[str, File]:
    """Drops the sentence-transformers modules that an adapter has anew, or no longer lists."""
    replaced = set(filter(None, map(companions.module_folder, own)))
    listing = own.get(companions.MODULES)
    listed = listing.as_utf8().read().decode(errors="replace") if listing else None
    return {
        name: file
        for name, file in files.items()
        if not (folder := companions.module_folder(name))
        or (folder not in replaced and (listed is None or folder[:-1] in listed))
    }


def _trained_tokenizer(adapters: Sequence[Adapter]) -> dict[str, File]:
    """Returns the first adapter's, where one that may have grown the vocabulary goes first."""
    owners = [(a, own) for a in adapters if (own := tokenizer_files(a.checkpoint))]
    if not owners:
        return {}
    grown = [entry for entry in owners if entry[0].replacements]
    adapter, own = (grown or owners)[0]
    for other, theirs in grown[1:]:
        name = next((n for n in OVERRIDING if n in own and n in theirs), None)
        if name and own[name].read_json() != theirs[name].read_json():
            raise MismatchError(
                f"{adapter.label} and {other.label} bring different tokenizers; merge one after "
                "the other if the last should win"
            )
    return own
