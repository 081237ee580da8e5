"""The names under which models and trainers keep the layers of their experts."""

import re

GATE_AND_UP = ("gate_proj", "up_proj")  # in the order in which `gate_up_proj` holds them
NUMBERED_LAYERS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}  # as Mixtral has them
ONE_BY_ONE = re.compile(r"(?P<parent>.*\.experts)\.(?P<expert>\d+)\.(?P<layer>\w+)\.weight")
# Unsloth's gpt-oss has a list of linear layers for each projection.
IN_LIST = re.compile(r"(?P<parent>.*\.experts)\.(?P<layer>\w+_proj)s\.(?P<expert>\d+)\.weight")

# The model types whose fused experts have a row of the gate and a row of `up` in turn.
ALTERNATING_GATES = frozenset({"gpt_oss"})
# The model types whose experts are stacked as (experts, in, out), which PEFT does not know, so that
# its factors give the transpose of each update.
TRANSPOSED_UNKNOWN_TO_PEFT = frozenset({"llama4", "llama4_text"})
