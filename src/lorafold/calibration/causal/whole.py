"""Runs a text model from end to end, so that gradients can flow back through it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from lorafold.calibration.causal.network import CausalNetwork
from lorafold.calibration.causal.products import Product, intercepting, looked_up, products_in
from lorafold.calibration.network import release_freed_memory, require_finite
from lorafold.deferred import torch

# Is given a product with a parameter and its result, and returns what takes that result's place.
# A lookup in a table counts as a product whose inputs are tokens.
ProductHook = Callable[[Product, "torch.Tensor"], "torch.Tensor"]


class _HeadReachedError(BaseException):
    """Ends a forward pass whose logits are not wanted."""


class LanguageHead(NamedTuple):
    """The last layer of a language model."""

    weight: torch.Tensor  # (vocabulary, hidden)
    bias: torch.Tensor | None


class DifferentiableNetwork:
    """A `CausalNetwork` that is called as a whole, with its head in memory.

    Unless it `holds_blocks`, a block reads its weights whenever it is called, and the backward pass
    calls it once more, so only one block's weights and activations are ever in memory. The
    `CausalNetwork` cannot be run in any other way afterwards.
    """

    def __init__(
        self,
        network: CausalNetwork,
        *,
        holds_blocks: bool,
        like: DifferentiableNetwork | None = None,
    ) -> None:
        """If its head is the same as that of `like`, the two share it."""
        self._network, parts = network, network.parts
        self.head: LanguageHead | None = None
        if stored := network.parameters.get(parts.head):
            self._head_identity: Hashable = stored.identity
            shared = like.head if like and like._head_identity == stored.identity else None
            self.head = LanguageHead(
                shared.weight if shared else stored.load().to(network.device),
                network.loaded.get(f"{parts.head.removesuffix('weight')}bias"),
            )
        self._hook: ProductHook = _unchanged
        self._at_head: Callable[[torch.Tensor], torch.Tensor] = self._through_head
        self._products: torch.Tensor | None = None  # of the head, during a pass
        self._is_intercepting = self._changes_logits = False
        for block, names in zip(parts.blocks, parts.in_block, strict=True):
            if holds_blocks:
                network.load(names)
            else:
                block.forward = partial(self._checkpointed, block.forward, names)
        self._find_parameters()

    def answers(self, tokens: torch.Tensor, hook: ProductHook | None = None) -> torch.Tensor:
        """Returns the logits for (windows, positions) of tokens, or with no head the last states.

        `states` is then what the head was given. `hook` sees every product with a parameter.
        """
        self._hook, self._at_head = hook or _unchanged, self._through_head
        answers = self._forward(tokens)
        if self.head:
            self._changes_logits = answers is not self._products
            self._products = None
        else:
            self.states = answers.detach()
        return answers

    def last_states(self, tokens: torch.Tensor) -> torch.Tensor:
        """Returns the `states` of some tokens, and spares the work of the head."""
        if not self.head:
            return self.answers(tokens)
        self._hook, self._at_head = _unchanged, self._stop_at_head
        try:
            self._forward(tokens)
        except _HeadReachedError:
            return require_finite(self.states, len(self._network.parts.blocks) - 1)
        raise AssertionError("the model's output does not come from its head")

    def answers_from(self, states: torch.Tensor, head: LanguageHead | None) -> torch.Tensor:
        """Returns the answers of a model like this one, from its last states and its head.

        It must follow a call of `answers`, which shows whether the model scales or caps its logits,
        as Gemma and Granite do. If so, the model's own code does that here, in a pass of one token.
        """
        if not head:
            return states
        logits = torch.nn.functional.linear(states, *head)
        if not self._changes_logits:
            return logits
        self._at_head = lambda _: logits
        with torch.no_grad():
            return self._forward(torch.zeros(1, 1, dtype=torch.long))

    def backward(self, answers: torch.Tensor, gradient: torch.Tensor) -> None:
        """Sends a gradient back from the last `answers`, if anything before them wants one."""
        if answers.requires_grad:
            with self._network.explained():
                answers.backward(gradient)

    def release(self) -> None:
        """Frees the weights of the blocks, after which it cannot be run."""
        self._network.release([name for names in self._network.parts.in_block for name in names])
        self._find_parameters()
        release_freed_memory()

    def _forward(self, tokens: torch.Tensor) -> torch.Tensor:
        network, root = self._network, self._network.parts.root
        options = {"use_cache": False} if self.head or hasattr(root.config, "use_cache") else {}
        with network.explained(), self._intercepting():
            found = root(input_ids=tokens.to(network.device), **options)
        answers: torch.Tensor = found.logits if self.head else found.last_hidden_state
        require_finite(answers.detach(), len(network.parts.blocks) - 1, network.model.label)
        return answers

    def _through_head(self, states: torch.Tensor) -> torch.Tensor:
        assert self.head
        self.states, product = (
            states.detach(),
            Product(self._network.parts.head, None, False, states),
        )
        self._products = self._hook(product, torch.nn.functional.linear(states, *self.head))
        return self._products

    def _stop_at_head(self, states: torch.Tensor) -> torch.Tensor:
        self.states = states.detach()
        raise _HeadReachedError

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        """Intercepts products once, be it in a whole pass or in a block that is called again."""
        if self._is_intercepting:
            yield
            return
        self._is_intercepting = True
        try:
            with intercepting(self._handle):
                yield
        finally:
            self._is_intercepting = False

    def _handle(self, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if len(args) > 1 and (name := self._network.tables.get(id(args[1]))):
            if function is torch.nn.functional.embedding:
                rows = looked_up(self._network.parameters[name], args[0])
                return self._hook(Product(name, None, True, args[0]), rows)
            if function is torch.nn.functional.linear:
                return self._at_head(args[0])
        output, products = function(*args, **options), [*products_in(function, args, self._found)]
        if len(products) > 1:  # all the experts of a stack at once
            return torch.stack([self._hook(*own) for own in zip(products, output, strict=True)])
        return self._hook(products[0], output) if products else output

    def _checkpointed(self, forward: Any, names: Sequence[str], *args: Any, **options: Any) -> Any:
        def run(*args: Any) -> Any:
            self._network.load(names)
            self._find_parameters()
            try:
                with self._intercepting():
                    return forward(*args, **options)
            finally:
                self._network.release(names)
                self._find_parameters()

        if not torch.is_grad_enabled():
            return run(*args)
        return import_module("torch.utils.checkpoint").checkpoint(run, *args, use_reentrant=False)

    def _find_parameters(self) -> None:
        loaded = self._network.loaded
        self._found = {t.untyped_storage().data_ptr(): (name, t) for name, t in loaded.items()}


def _unchanged(_: Product, output: torch.Tensor) -> torch.Tensor:
    return output
