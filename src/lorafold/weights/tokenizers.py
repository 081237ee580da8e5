"""The names of a tokenizer's files."""

import re

VOCABULARY = re.compile(
    r"tokenizer\.(json|model)|vocab\.(json|txt)|(spiece|sentencepiece.*)\.model"
)
TOKENIZER = re.compile(
    VOCABULARY.pattern + r"|(tokenizer_config|special_tokens_map|added_tokens)\.json|merges\.txt"
)
TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.*")
