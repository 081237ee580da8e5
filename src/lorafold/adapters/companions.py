"""The trained weights and settings that trainers save beside an adapter's own two files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from lorafold.adapters.files import PEFT_CONFIG
from lorafold.models.tokenizers import is_tokenizer_file
from lorafold.storage.checkpoints import Checkpoint, is_weights_file
from lorafold.storage.files import File
from lorafold.wording import some

GENERATION_CONFIG = "generation_config.json"
MODULES = "modules.json"  # sentence-transformers' list of the steps that follow the model
# Tensors of the base that were trained whole, as LLaVA's and Qwen-VL's trainers save them.
BASE_WEIGHTS = ("non_lora_trainables.bin", "non_lora_state_dict.bin")
VALUE_HEADS = ("value_head.safetensors", "value_head.bin")  # of a reward model
# What a merged model needs beside its weights, apart from a tokenizer.
_CARRIED = (
    *VALUE_HEADS,
    GENERATION_CONFIG,
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    MODULES,
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
)
_PICKLES_AND_ARRAYS = (".pkl", ".pickle", ".joblib", ".npy")  # as SetFit saves its head
_MODULE_FOLDER = re.compile(r"\d+_[A-Z]\w*/")  # sentence-transformers' `1_Pooling`, `2_Dense`
# The state of a training run, and its earlier checkpoints.
TRAINER_STATE = re.compile(
    r"(checkpoint|global_step|step|epoch)[-_]?\d+/|(runs|wandb|logs)/|\d+_adapters\."
    r"|(optimizer|scheduler|lr_scheduler|scaler|rng_state|random_states?|sampler|dl_state_dict"
    r"|custom_checkpoint|training_args|recipe_state)(_\w+)?\.|rank\d+-of-\d+-"
)


def module_folder(name: str) -> str | None:
    """Returns the folder of the sentence-transformers module that a file belongs to, if any."""
    found = _MODULE_FOLDER.match(name)
    return found[0] if found else None


def carried_files(checkpoint: Checkpoint) -> dict[str, File]:
    """Returns the tokenizer, settings and heads in an adapter's folder, which its model needs."""
    return _found(checkpoint, filter(_is_carried, _listing(checkpoint)))


def base_weight_files(checkpoint: Checkpoint) -> dict[str, File]:
    """Returns the files beside an adapter that hold new values for tensors of the base."""
    has_own_folder = checkpoint.is_folder or checkpoint.beside(PEFT_CONFIG)
    return _found(checkpoint, BASE_WEIGHTS if has_own_folder else ())


def unused_file_warnings(checkpoint: Checkpoint, used: Iterable[str]) -> Iterator[str]:
    """Names what was trained and saved beside an adapter, but that no command applies or carries.

    `used` are the labels of the further files that the adapter was read from.
    """
    own = {shard.name.partition(".")[0] for shard in checkpoint.shards}
    shards = {shard.name for shard in checkpoint.shards}
    weights = [
        name
        for name in _listing(checkpoint)
        if (is_weights_file(name) or name.endswith(_PICKLES_AND_ARRAYS))
        and not (name in shards or _is_in_other_format(name, own))
        and not (_is_carried(name) or TRAINER_STATE.match(name))
    ]
    if unknown := [n for n, f in _found(checkpoint, weights).items() if f.label not in used]:
        yield (
            f"{checkpoint.label} also holds {some(unknown, 8)}, which lorafold does not use; if "
            "those weights were trained with the adapter, the result lacks them"
        )
    is_named_file = not checkpoint.is_folder and own == {"adapter_model"}
    beside = (*_CARRIED, "tokenizer_config.json", "chat_template.jinja") if is_named_file else ()
    if passed_over := _found(checkpoint, beside):
        yield (
            f"{checkpoint.label} was named alone, so {some(passed_over)} beside it is not used; "
            "name its folder instead if that belongs to the adapter"
        )


def lost_file_warnings(
    checkpoints: Sequence[Checkpoint], kept: Mapping[str, File], remedy: str
) -> Iterator[str]:
    """Names the adapters' carried files whose content is not among the `kept` ones."""
    for checkpoint in checkpoints:
        if lost := lost_files(carried_files(checkpoint), kept):
            yield f"the result lacks {some(lost, 8)} from {checkpoint.label}; {remedy}"


def lost_files(files: Mapping[str, File], kept: Mapping[str, File]) -> list[str]:
    """Returns the names of those files whose content is not among the `kept` ones."""
    return [n for n, file in files.items() if n not in kept or not same_content(file, kept[n])]


def same_content(first: File, second: File) -> bool:
    """Says whether two files have the same bytes. One edited in memory counts as its source."""
    if first.label == second.label:
        return True
    if first.size_bytes != second.size_bytes:
        return False
    with first.open() as ours, second.open() as theirs:
        pieces = iter(lambda: ours.read(2**20), b"")
        return all(piece == theirs.read(len(piece)) for piece in pieces)


def _is_in_other_format(name: str, stems: set[str]) -> bool:
    """Says whether a file has one of the stems and one ending, as `adapter_model.bin` has."""
    return name.removesuffix(".index.json").rpartition(".")[0] in stems


def _is_carried(name: str) -> bool:
    return name in _CARRIED or is_tokenizer_file(name) or module_folder(name) is not None


def _listing(checkpoint: Checkpoint) -> list[str]:
    return checkpoint.location.folder.names if checkpoint.location and checkpoint.is_folder else []


def _found(checkpoint: Checkpoint, names: Iterable[str]) -> dict[str, File]:
    return {name: file for name in names if (file := checkpoint.beside(name))}
