"""Strips of stored rows give the tensors that transformers' own conversions give."""

from types import SimpleNamespace

import pytest
import torch
from transformers import conversion_mapping
from transformers import core_model_loading as loading

from lorafold.models.loading import operations
from lorafold.models.loading.conversions import Operation
from lorafold.models.loading.views import as_loaded
from lorafold.storage.sources import in_memory

CONFIG = {"num_attention_heads": 2}
EXPERTS = {f"{role}.{e}.w": (4, 5) for role in "ab" for e in range(3)}
QKV = dict.fromkeys(["q_proj", "k_proj", "v_proj"], (8, 5))
# Name: the operations, the stored shapes, and the shapes in memory.
CASES = {
    "equal parts": ([loading.Chunk(0)], {"a": (24, 5)}, QKV),
    "parts of a bias": ([loading.Chunk(0)], {"a": (8,)}, {"x": (4,), "y": (4,)}),
    "unequal parts": ([loading.Split(0)], {"a": (9, 5)}, {"x": (7, 5), "y": (2, 5)}),
    "kernels": ([loading.Concatenate(0)], {"a": (3, 1, 4), "b": (2, 1, 4)}, {"x": (5, 1, 4)}),
    "joined stacks": ([loading.Concatenate(1)], {"a": (3, 4, 5), "b": (3, 4, 5)}, {"x": (3, 8, 5)}),
    "experts": ([loading.MergeModulelist(0), loading.Concatenate(1)], EXPERTS, {"x": (3, 8, 5)}),
    "dealt experts": (
        [loading.ErnieFuseAndSplitTextVisionExperts()],
        {f"{role}.{e}.w": (4 if e < 2 else 3, 5) for role in "ab" for e in range(4)},
        {"x": (2, 8, 5), "y": (2, 6, 5)},
    ),
    "square transpose": ([loading.Transpose(0, 1)], {"a": (4, 4)}, {"x": (4, 4)}),
    "transposed stack": ([loading.Transpose(1, 2, True)], {"a": (3, 4, 5)}, {"x": (3, 5, 4)}),
    "stack as it is": ([loading.Transpose(1, 2, True)], {"a": (3, 5, 4)}, {"x": (3, 5, 4)}),
    "interleaved stack": (
        [loading.Interleave(1), loading.Chunk(1)],
        {"a": (3, 8, 5)},
        {"x": (3, 4, 5), "y": (3, 4, 5)},
    ),
    "rotary": (
        [loading.Chunk(0), loading.PermuteForRope(permute_layer_names=["q_proj", "k_proj"])],
        {"a": (24, 5)},
        QKV,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_converted_parameter_reads_as_transformers_loads_it(case):
    steps, shapes, targets = CASES[case]
    stored = {name: torch.randn(shape) for name, shape in shapes.items()}
    patterns = {name: f"{name[0]}.*.w" if "." in name else name for name in stored}
    groups = list(dict.fromkeys(patterns.values()))
    converter = loading.WeightConverter(groups, list(targets), steps)
    first = next(iter(targets))
    for name, tensor in stored.items():
        converter.add_tensor(first, name, patterns[name], tensor)
    model = SimpleNamespace(get_parameter=lambda name: torch.empty(targets[name]))
    expected = converter.convert(first, model=model, config=SimpleNamespace(**CONFIG))

    steps = [Operation.of(step) for step in steps]
    layouts = operations.converted(steps, shapes, targets, len(groups), CONFIG)
    skeleton = SimpleNamespace(parameters={n: SimpleNamespace(shape=s) for n, s in targets.items()})
    loaded = as_loaded({n: in_memory(n, t) for n, t in stored.items()}, layouts, skeleton)
    assert loaded.keys() == expected.keys()
    for name, tensor in loaded.items():
        assert torch.equal(tensor.load(), expected[name])
        chunks = [chunk.clone() for chunk in tensor.chunks(range(1, tensor.count - 1), 7)]
        torch.testing.assert_close(chunks, list(expected[name].flatten()[1:-1].split(7)))


def test_a_cut_across_columns_is_not_taken_for_one_across_rows():
    targets = {"x": (4, 2), "y": (4, 2)}
    layouts = operations.converted(
        [Operation(name="Chunk", dim=1)], {"a": (4, 4)}, targets, 1, CONFIG
    )
    assert not any(layout.matrices for layout in layouts.values())


def test_the_operations_that_cannot_be_followed_are_the_documented_ones():
    used = {
        type(operation).__name__
        for rules in conversion_mapping._build_checkpoint_conversion_mapping().values()
        for rule in rules
        for operation in getattr(rule, "operations", ())
    }
    assert used - operations._OPERATIONS.keys() <= {"Inkling2LoopMergeMessageQueries"}
