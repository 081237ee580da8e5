"""Lists the model types whose loading is known without importing transformers.

A test compares the list with the installed transformers.
"""

from __future__ import annotations

import re

from lorafold.models.model import Model

# transformers loads these as they are stored, and their names show which tensors are ordinary
# layers. Each is listed under the prefix that a class with a head gives to the model's body.
_PLAIN = {
    "model": "llama mistral ministral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo olmo2 "
    "olmo3 granite cohere cohere2 smollm3 starcoder2 stablelm glm glm4 exaone4 seed_oss opt bart "
    "mbart marian m2m_100 modernbert",
    "transformer": "gpt2 gpt_neo gptj gpt_bigcode bloom falcon",
    "bert": "bert",
    "roberta": "roberta xlm-roberta camembert",
    "distilbert": "distilbert",
    "electra": "electra",
    "mpnet": "mpnet",
    "": "t5 mt5 umt5",
}
PLAIN_TYPES = {kind: prefix for prefix, kinds in _PLAIN.items() for kind in kinds.split()}

_HEADLESS = re.compile(r"(?<!Head)(?<!Heads)(?<!MT)Model$")


def loads_as_stored(model: Model) -> bool:
    """Tells whether a checkpoint is known to have exactly the names of the model in memory."""
    prefix = PLAIN_TYPES.get(model.model_type)
    if prefix is None or any(name.endswith("LayerNorm.gamma") for name in model.weights):
        return False
    has_prefix = any(name.startswith(f"{prefix}.") for name in model.weights)
    is_headless = bool(_HEADLESS.search(model.architecture))
    return not prefix or not model.architecture or has_prefix != is_headless
