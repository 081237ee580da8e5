import pytest
import torch

from tests.support import plain


@pytest.fixture
def sharded(tmp_path):
    """Arguments for a merge of many tasks, in three shards, whose rounding is at random."""
    from huggingface_hub import save_torch_state_dict

    tensors = plain.base_tensors(blocks=24, dtype=torch.bfloat16, shape=(256, 512))
    (base := tmp_path / "base").mkdir()
    save_torch_state_dict(tensors, base, max_shard_size=2_200_000)
    (base / "config.json").write_text("{}")
    adapter = plain.save_peft(
        tmp_path / "adapter", plain.factors(plain.projections(24), (256, 512))
    )
    return {"base": base, "adapters": adapter, "rounding": "stochastic"}


@pytest.fixture(autouse=True)
def flushing():
    """Leaves `os.fsync` as it is, unlike the fixture that this one hides."""
