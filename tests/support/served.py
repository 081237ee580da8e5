"""Runs a written adapter in PEFT, and reads it by the rules of vLLM's loader."""

import json
import re
import warnings

from peft import PeftModel, get_peft_model_state_dict

from tests.support import models


def peft_logits(base, folder, task="CausalLM", model=None):
    """The logits under PEFT, which must use every tensor in the file and miss none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wrapped = PeftModel.from_pretrained(model or models.load(base, task), folder)
    assert not [w for w in caught if "missing adapter keys" in str(w.message)]
    in_file = {key for key in models.read_tensors(folder) if ".lora_" in key}
    loaded = get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    assert in_file == {key for key in loaded if ".lora_" in key}
    return models.logits(wrapped)


def vllm_updates(folder):
    """Each weight's update in float64, with only `r` and `lora_alpha` read, as old releases do."""
    config = json.loads((folder / "adapter_config.json").read_text())
    unset = "use_dora use_rslora lora_bias rank_pattern alpha_pattern trainable_token_indices"
    assert not [field for field in unset.split() if config.get(field)]
    assert config["bias"] == "none" and config["init_lora_weights"] is True
    assert config["target_modules"] and set(config["modules_to_save"] or ()) <= {"score"}
    tensors, updates = models.read_tensors(folder), {}
    for key, down in tensors.items():
        found = re.fullmatch(
            r"base_model\.model\.(.*)\.lora_(embedding_([AB])|([AB])\.weight)", key
        )
        assert found or key == "base_model.model.score.weight", key
        if found and "A" in found.groups():
            assert len(down) == config["r"]
            up = tensors[key.replace("_A", "_B")]
            update = config["lora_alpha"] / config["r"] * up.double() @ down.double()
            updates[f"{found[1]}.weight"] = update.T if found[3] else update
    return updates
