"""A model writes the text that transformers would sample from it."""

import pytest
import torch

from lorafold.architectures.llama import LlamaWidths
from lorafold.calibration.generating import generate, openings
from lorafold.calibration.network import Network
from lorafold.calibration.whole_network import WholeNetwork
from lorafold.storage.sources import in_memory
from tests.support import widths


def whole(model, holds_blocks):
    state = model.state_dict()
    tensors = {name.removeprefix("model."): in_memory(name, t) for name, t in state.items()}
    network = Network(model.config.to_dict(), tensors, LlamaWidths.CALIBRATION, "cpu", print)
    return WholeNetwork(network, holds_blocks=holds_blocks)


@pytest.mark.slow_except("True")
@torch.no_grad()
@pytest.mark.parametrize("holds_blocks", [True, False])
def test_tokens_are_drawn_by_the_probabilities_of_transformers(holds_blocks):
    model, generator = widths.transformer("llama"), torch.Generator().manual_seed(0)
    starts = [[1, 7, 9], [1]] * 2000
    tokens = generate(whole(model, holds_blocks), starts, 6, generator, lambda done: None)
    assert (tokens[::2, :3] == torch.tensor([1, 7, 9])).all()
    expected = model(torch.tensor([[1, 7, 9]])).logits[0, -1].softmax(0)
    shares = tokens[::2, 3].bincount(minlength=widths.VOCABULARY) / 2000
    assert ((shares - expected).abs() < 4 * (expected / 2000).sqrt() + 1e-3).all()


def test_a_chat_model_is_also_started_on_chats():
    tokenizer = widths.tokenizer()
    tokenizer.chat_template = "w1 w5 w6 {{ messages[0].content }} w8"
    starts = openings(tokenizer, 16, torch.Generator().manual_seed(0))
    assert starts.count([1, 5, 6]) == 3
    assert all(start[0] == 1 for start in starts)
