"""Measures which directions of a low-rank pair matter to the model's answers.

For an update U·D, let z = D·x for a layer's input x, and h = Uᵀ·g for the gradient g at its output
of the log-probability of a token that is drawn from the model's own prediction. Putting U·M·D in
its place costs a KL divergence of about ½·E[(hᵀ·(I − M)·z)²]. That is taken as
½·‖G^½·(I − M)·C^½‖², with a matrix G for the h and a matrix C for the z, each only (rank, rank).
So the singular values of G^½·C^½ say what each direction is worth, in one unit for all layers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from lorafold.calibration.adapters.sites import Site, SiteTable, times_inputs
from lorafold.calibration.causal.products import Product
from lorafold.calibration.causal.whole import DifferentiableNetwork
from lorafold.deferred import torch
from lorafold.linalg.factored import Factors

_RIDGE = 0.03  # the share of plain weight error that is mixed in, for what the text never shows
_NOISE = 1e-7  # directions below this share of the first are rounding noise


class OrderedPair(NamedTuple):
    """A pair whose first k directions are the best pair of rank k, for every k."""

    pair: Factors
    values: torch.Tensor  # (rank,): the root of twice the loss that each direction's lack brings


class Sensitivity:
    """The sums that make the two matrices of one pair, in the basis of its plain SVD."""

    def __init__(self, pair: Factors) -> None:
        self.pair = pair.truncated(pair.rank)
        self.values = self.pair.singular_values().cpu()  # the plain ones
        self._downs, self._ups = torch.zeros(2, pair.rank, pair.rank, dtype=torch.float64)
        self._count = 0

    @property
    def is_measured(self) -> bool:
        """Whether the pair has had any bearing on the answers."""
        return bool(self._downs.trace() > 0)

    def add(self, downs: torch.Tensor, ups: torch.Tensor) -> None:
        """Adds the z and the h of some tokens, each (tokens, rank).

        Each side is weighted by the other's size at the same token. The two are far from
        independent: the first token of a text has inputs that are hundreds of times the usual
        size, and gradients that are as much smaller.
        """
        downs, ups = downs.cpu().double(), ups.cpu().double()
        self._downs += (downs * ups.square().sum(1, keepdim=True)).T @ downs
        self._ups += (ups * downs.square().sum(1, keepdim=True)).T @ ups
        self._count += len(downs)

    def ordered(self, answers: int) -> OrderedPair:
        """Returns the pair in the order of its worth, after gradients from that many answers."""
        plain, total = self.values, self._downs.trace()
        ridge = _RIDGE + len(plain) / self._count  # an expert may have met few tokens
        prior = torch.diag(ridge * plain / plain.sum())
        downs, ups = (_root(own / total + prior) for own in (self._downs, self._ups))
        left, values, right = torch.linalg.svd(ups @ downs)
        weights = values.rsqrt().masked_fill_(values <= _NOISE * values[0], 0.0)
        up, down = self.pair.up, self.pair.down
        ordered = Factors(
            up @ (downs @ right.T * weights).to(up), (weights[:, None] * left.T @ ups).to(up) @ down
        )
        return OrderedPair(ordered, values * (total / answers).sqrt() / (1 + ridge))


def _root(matrix: torch.Tensor) -> torch.Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    root: torch.Tensor = vectors * values.clamp_min(0).sqrt() @ vectors.T
    return root


class SensitivityProbe:
    """The gatherer of the sensitivities of many pairs, from passes of text through a model."""

    def __init__(
        self, sites: Mapping[Sensitivity, Sequence[Site]], generator: torch.Generator
    ) -> None:
        self._sites, self._generator = SiteTable(sites), generator
        self.answers = 0

    def run(self, network: DifferentiableNetwork, tokens: torch.Tensor) -> torch.Tensor:
        """Runs (windows, positions) of tokens forward and backward, and returns the last states."""
        with torch.enable_grad():
            answers = network.answers(tokens, self._watch)
        draw = self._label_gradient if network.head else self._noise
        network.backward(answers, draw(answers.detach()))
        self.answers += tokens.numel()
        return network.states

    def _label_gradient(self, logits: torch.Tensor) -> torch.Tensor:
        """Returns the gradient of the loss for labels that are drawn from the logits."""
        chances = logits.softmax(-1)
        sums = chances.cumsum(-1)
        draws = torch.rand(*sums.shape[:-1], 1, generator=self._generator).to(sums)
        labels = torch.searchsorted(sums, draws * sums[..., -1:]).clamp_max(sums.shape[-1] - 1)
        return chances.scatter_add_(-1, labels, -torch.ones_like(draws))

    def _noise(self, states: torch.Tensor) -> torch.Tensor:
        """Returns the like for a model with no head, whose loss is its states' squared error."""
        return torch.randn(states.shape, generator=self._generator).to(states)

    def _watch(self, product: Product, output: torch.Tensor) -> torch.Tensor:
        if not torch.is_grad_enabled():  # as in the layers that choose tokens for sparse attention
            return output
        for sensitivity, site in self._sites.met_by(product, output):
            # A new tensor, which has a gradient even where nothing before it has.
            output = output + output.new_zeros((), requires_grad=True)
            output.register_hook(self._listener(sensitivity, site, product))
        return output

    def _listener(
        self, sensitivity: Sensitivity, site: Site, product: Product
    ) -> Callable[[torch.Tensor], None]:
        first, second = site.as_met(sensitivity.pair, product)
        device, is_reversed = product.inputs.device, site.is_reversed_in(product)
        with torch.no_grad():
            inner = times_inputs(product, first.to(device, torch.float32)).flatten(0, -2)

        def listen(gradient: torch.Tensor) -> None:
            outer = gradient.flatten(0, -2) @ second.to(gradient)
            sensitivity.add(*((outer, inner) if is_reversed else (inner, outer)))

        return listen
