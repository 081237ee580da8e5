"""The levels that torch's wrappers add to names reach no converted adapter, in any dialect."""

import pytest

import lorafold
from tests.support import plain

STEMS = {
    "_orig_mod.transformer.blocks.0.attn1.to_q",
    "module.transformer.blocks.0.attn1.to_q",
    "transformer.blocks.0._checkpoint_wrapped_module.attn1.to_q",
    "diffusion_model._orig_mod.blocks.0.self_attn.q",
    "lora_unet__orig_mod_blocks_0_self_attn_q",
    "lora_unet_blocks_0__orig_mod_self_attn_q",
}


@pytest.mark.parametrize("stem", sorted(STEMS))
def test_a_wrapped_module_gets_the_models_own_name(stem):
    up, down = plain.noise(1536, 2), plain.noise(2, 1536, seed=1)
    source = {f"{stem}.lora_B.weight": up, f"{stem}.lora_A.weight": down}
    name = "transformer.blocks.0.attn1.to_q"
    expected = {f"{name}.lora_B.weight": up, f"{name}.lora_A.weight": down}
    plain.assert_same(lorafold.convert(source, to="diffusers").tensors, expected)


def test_a_models_own_parameter_may_be_called_alpha(job, tmp_path):
    trained = {"layers.1.gate.alpha": plain.noise(4, seed=3)}
    base = job.tensors | {"layers.1.gate.alpha": plain.noise(4)}
    adapter = plain.save_peft(tmp_path / "with alpha", job.pairs, trained)
    plain.assert_same(lorafold.merge(base, adapter).tensors, job.expected | trained)
