"""Any causal language model gives transformers' own logits, with one block loaded at a time."""

import threading
from collections import defaultdict

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lorafold.calibration.causal.network import CausalNetwork
from lorafold.calibration.causal.parameters import CausalModel
from lorafold.calibration.causal.scores import divergences
from lorafold.calibration.causal.uses import StoredMatrix
from lorafold.errors import LorafoldError
from lorafold.models.opening import open_model
from lorafold.storage.hub import HubAccess
from tests.support import gguf_files, gguf_models, quantised, tiny

TOKENS = torch.randint(3, 150, (2, 9), generator=torch.Generator().manual_seed(0))
QUICK = ("llama", "gpt2", "mixtral", "gemma4_text", "qwen3_next", "gpt_oss", "gemma3")


def sampled(names):
    return [pytest.param(n, marks=() if n in QUICK else pytest.mark.sweep) for n in names]


def network_of(path, originals=()):
    model = open_model(path, HubAccess())
    weights = model.decoded_tensors
    return CausalNetwork(CausalModel(model, weights, originals), weights, "cpu", lambda *_: None)


def run(network):
    """The logits, and the inputs that each stored matrix met."""
    seen = defaultdict(list)
    with torch.no_grad(), network.started([TOKENS]) as (batch,):
        for number in network.each_block(""):
            others = (own for n, own in enumerate(network.parts.in_block) if n != number)
            assert all(network.loaded.keys().isdisjoint(names) for names in others)
            with network.watching(lambda matrix, inputs: seen[matrix].append(inputs.clone())):
                network.run(batch)
        return network.logits(batch), {matrix: torch.cat(own) for matrix, own in seen.items()}


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, use_cache=False).logits


def squared_outputs(path, seen):
    """The sum of the squares of all products, which a wrong order or expert would change."""
    weights, total = open_model(path, HubAccess()).decoded_tensors, 0.0
    for (key, expert, is_transposed), inputs in seen.items():
        matrix = weights[key].load().double()[... if expert is None else expert]
        matrix = matrix.reshape(-1, matrix.shape[-1])
        total += (inputs.double() @ (matrix if is_transposed else matrix.T)).square().sum()
    return total


@pytest.mark.one_case_in(4)
@pytest.mark.parametrize("name", sampled(gguf_models.MODELS))
def test_the_logits_are_those_of_transformers(name, tmp_path):
    (model := gguf_models.build(name)).save_pretrained(tmp_path)
    logits, seen = run(network_of(tmp_path))
    torch.testing.assert_close(logits, logits_of(model), atol=1e-4, rtol=1e-4)
    assert seen and all(inputs.ndim == 2 for inputs in seen.values())


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_every_causal_model_of_transformers_runs(model_type, tmp_path):
    try:
        model_class = tiny.model_class(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
        model_class(tiny.outline(model_class, 10**7).config).save_pretrained(tmp_path)
        expected = logits_of(model_class.from_pretrained(tmp_path, dtype=torch.float32))
        assert expected.isfinite().all()
    except Exception as error:
        pytest.skip(f"transformers does not run a tiny one: {str(error)[:100]}")
    if model_type == "inkling2_loop_text":
        pytest.xfail("lorafold does not follow how transformers loads its message queries")
    logits, seen = run(network_of(tmp_path))
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)
    assert seen


@pytest.mark.slow_except("mixtral")
@pytest.mark.parametrize("name", sampled(gguf_files.HEADERS))
def test_a_gguf_file_runs_and_its_matrices_meet_their_inputs_in_its_own_order(name, tmp_path):
    (model := gguf_models.build(name)).save_pretrained(folder := tmp_path / "model")
    gguf_files.save(file := tmp_path / "model.gguf", model, name)
    if name == "glm4v":
        pytest.skip("transformers has no class for its text part alone")
    logits, seen = run(network_of(file, [model.config.to_dict()]))
    torch.testing.assert_close(logits, logits_of(model), atol=1e-4, rtol=1e-4)
    if name != "deepseek_v3":  # whose heads each meet the inputs in a matrix of their own
        expected = squared_outputs(folder, run(network_of(folder))[1])
        torch.testing.assert_close(squared_outputs(file, seen), expected, rtol=1e-4, atol=0)


def test_a_gguf_file_runs_by_its_header_alone(tmp_path):
    model = gguf_models.build("mistral")
    quantised.save_model(path := tmp_path / "model.gguf", model)
    torch.testing.assert_close(run(network_of(path))[0], logits_of(model), atol=1e-4, rtol=1e-4)


def test_a_layer_is_seen_with_its_inputs_and_takes_new_values(tmp_path):
    (model := gguf_models.build("llama")).save_pretrained(tmp_path)
    key, layer, inputs = "model.layers.1.mlp.down_proj", model.model.layers[1].mlp.down_proj, []
    layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0].flatten(0, 1)))
    before = logits_of(model)
    seen = run(network_of(tmp_path))[1]
    torch.testing.assert_close(seen[StoredMatrix(f"{key}.weight", None, False)], inputs[0])

    layer.weight.data.mul_(2)
    changed = network_of(tmp_path)
    changed.put(f"{key}.weight", layer.weight.data)
    p, q = (logits[:, :-1].double().log_softmax(-1) for logits in (before, logits_of(model)))
    (found,) = divergences(network_of(tmp_path), {"": changed}, [TOKENS])
    assert found == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-3)


def test_a_pass_that_is_given_up_leaves_no_thread(tmp_path):
    gguf_models.build("llama").save_pretrained(tmp_path)
    network = network_of(tmp_path)
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), network.started([TOKENS, TOKENS]):
        for _ in network.each_block(""):
            raise KeyboardInterrupt
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("model_type", ["bert", "t5"])
def test_another_kind_of_model_is_refused(model_type, tmp_path):
    tiny.build(model_type).save_pretrained(tmp_path)
    with pytest.raises(LorafoldError, match="causal language model"):
        network_of(tmp_path)
