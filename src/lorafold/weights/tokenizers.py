"""The names of a tokenizer's files."""

import re

from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.files import File

VOCABULARY = re.compile(
    r"tokenizer\.(json|model)|vocab\.(json|txt)|(spiece|sentencepiece.*)\.model"
)
TOKENIZER = re.compile(
    VOCABULARY.pattern + r"|(tokenizer_config|special_tokens_map|added_tokens)\.json|merges\.txt"
)
TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.*")


def tokenizer_files(checkpoint: Checkpoint) -> dict[str, File]:
    location = checkpoint.location
    names = location.folder.names if location and checkpoint.is_folder else []
    wanted = (name for name in names if TOKENIZER.fullmatch(name) or TEMPLATE.fullmatch(name))
    return {name: file for name in wanted if (file := checkpoint.beside(name))}
