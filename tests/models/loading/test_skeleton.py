"""What lorafold knows without transformers agrees with it, and a config cannot misuse it."""

import pytest
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models.auto import modeling_auto

from lorafold.architectures.core.layer_kinds import is_embedding, may_be_embedding
from lorafold.architectures.registry import ARCHITECTURES, model_type_named
from lorafold.models.loading.model_types import loads_as_stored
from lorafold.models.loading.parameters import ParameterKind
from lorafold.models.loading.skeleton import NoSkeletonError, Skeleton
from lorafold.models.model import Model
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.shards import Shard
from lorafold.storage.tensors import MetaTensor

PLAIN_TYPES = [
    name
    for family in ARCHITECTURES
    for name, facts in family.model_types.items()
    if facts.body_prefix is not None
]
CLASSES = (
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
)


def described(model_type, parameters=None, /, **changes):
    """A model with its type's default config, and no values."""
    architecture = next(table[model_type] for table in CLASSES if model_type in table)
    config = transformers.AutoConfig.for_model(model_type).to_dict()
    config |= {"architectures": [architecture]} | changes
    tensors = {n: MetaTensor(FLOAT32, p.shape, n, "base") for n, p in (parameters or {}).items()}
    return Model(Checkpoint("base", (Shard("", tensors),)), config)


@pytest.mark.one_case_in(10)
@pytest.mark.parametrize("model_type", PLAIN_TYPES)
def test_a_plain_type_loads_as_stored_and_has_only_ordinary_layers(model_type):
    skeleton = Skeleton(
        described(model_type, **{"head_dim": 128} if model_type == "ministral" else {})
    )
    model = described(model_type, skeleton.parameters)
    assert loads_as_stored(model)
    assert not get_model_conversion_mapping(skeleton._network, add_legacy=False)
    uses_conv1d = model_type_named(model_type).uses_conv1d
    linear = ParameterKind.CONV1D if uses_conv1d else ParameterKind.LINEAR
    for name, parameter in skeleton.parameters.items():
        module = name.removesuffix(".weight")
        is_whole = is_embedding(module, parameter.shape) or may_be_embedding(module)
        is_whole = is_whole or parameter.aliases or min(parameter.shape) == 1
        is_whole = is_whole or len(parameter.shape) < 2
        assert is_whole or (parameter.kind is linear and parameter.suits_lora), name


def test_a_checkpoint_without_its_class_s_prefix_does_not_load_as_stored():
    parameters = Skeleton(described("gpt2")).parameters
    headless = {name.removeprefix("transformer."): p for name, p in parameters.items()}
    assert not loads_as_stored(described("gpt2", headless))
    assert loads_as_stored(described("gpt2", headless, architectures=["GPT2Model"]))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["pipeline"]}, "has no pipeline"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "has no Llama"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is more than"),
        ({"vision_config": {"backbone": "some/repository"}}, "defined elsewhere"),
        ({"hidden_size": "wide"}, "cannot build LlamaForCausalLM"),
    ],
)
def test_a_config_that_transformers_should_not_build_gives_the_reason(changes, words):
    with pytest.raises(NoSkeletonError, match=words):
        Skeleton(described("llama", **changes))


def test_labels_are_not_taken_for_settings():
    labels = {"label2id": {"backbone": 1, "layer": 9000}, "num_hidden_layers": 1}
    assert Skeleton(described("llama", **labels)).parameters


def test_a_config_cannot_choose_a_kernel():
    model = described("llama", num_hidden_layers=1, attn_implementation="some/kernel")
    assert Skeleton(model)._network.config._attn_implementation in ("sdpa", "eager")
