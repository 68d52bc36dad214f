"""`Trace_ELBO` on the same draws in every step, which run through the model all at once."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from pyro.infer import Trace_ELBO
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ..core.factors import Joint
from ..core.guides import Fit
from ..core.objective import is_data
from ..devices import seeded

NUMBERS_IN_A_PASS = 2**22  # that its draws may keep for their gradients
DATA_DISCOUNT = 8  # on the size of a tensor that all draws share


class FixedDrawELBO(Trace_ELBO):
    """Its particles are a Gaussian guide's mean + Cholesky factor × each row of `noise`.

    So the loss is a smooth function of the guide, and two values of it compare exactly. Pyro's
    vectorized particles would need a model that broadcasts, so these use `torch.vmap`, or else
    take turns.

    Attributes:
        cost: The numbers that one draw keeps for its gradient, as a measure of its work.
        is_random: Whether the model draws anything else, such as a subsample.
        at_once: The draws in one pass through the model.
        gradients: Of each draw's loss in its own noise, in the last step.
        losses, log_likelihoods: Of each draw, in the last step.
    """

    gradients: Tensor
    losses: Tensor
    log_likelihoods: Tensor

    def __init__(self, fit: Fit, guide: Any, size: int) -> None:
        super().__init__()
        self.noise = torch.zeros(1, size, dtype=torch.float64, device="cpu")
        self.cost, self.is_random = self._probe(fit, guide)
        self.at_once = 1
        draw = partial(self._terms, fit.model, guide, fit.example, fit.keywords)
        if not self.is_random:
            with suppress(Exception):  # whatever the model does that vmap cannot follow
                noise = self.noise.repeat(2, 1).requires_grad_()
                torch.autograd.grad(_side_by_side(draw, noise)[0].sum(), noise)
                self.at_once = max(NUMBERS_IN_A_PASS // self.cost, 1)

    def loss_and_grads(
        self, model: Callable[..., Any], guide: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> float:
        draw, passes = partial(self._terms, model, guide, args, kwargs), []
        for rows in self.noise.split(self.at_once):
            noise = rows.clone().requires_grad_()
            loss, fit = _side_by_side(draw, noise) if len(noise) > 1 else draw(noise[0])
            [gradients] = torch.autograd.grad(loss.sum(), noise)
            passes.append((gradients, *(t.detach().cpu().double().view(-1) for t in (loss, fit))))
        self.gradients, self.losses, self.log_likelihoods = map(
            torch.cat, zip(*passes, strict=True)
        )
        return float(self.losses.mean())

    def _terms(
        self, model: Any, guide: Any, args: Any, kwargs: Any, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One draw's loss and log-likelihood."""
        model_trace, guide_trace = self._get_trace(model, _FromNoise(noise)(guide), args, kwargs)
        loss = _total(guide_trace) - _total(model_trace)
        return loss, _total(model_trace, is_data)

    def _probe(self, fit: Fit, guide: Any) -> tuple[int, bool]:
        sizes: list[int] = []

        def keep(tensor: Tensor) -> Tensor:
            # A square tensor may be for a solve, which copies it for each draw.
            is_square = tensor.ndim > 1 and tensor.shape[-1] == tensor.shape[-2]
            sizes.append(
                tensor.numel() // (1 if tensor.requires_grad or is_square else DATA_DISCOUNT)
            )
            return tensor.detach()

        def uncounted(*args: Any, **kwargs: Any) -> None:
            guide(*args, **kwargs)
            sizes.clear()  # all draws share the guide's matrices

        def next_numbers() -> list[float]:
            return [torch.rand((), device=each).item() for each in ("cpu", fit.model.device)]

        noise = self.noise[0].clone().requires_grad_()
        with seeded(0, fit.model.device):
            undisturbed = next_numbers()
        with seeded(0, fit.model.device), saved_tensors_hooks(keep, lambda tensor: tensor):
            self._terms(fit.model, uncounted, fit.example, fit.keywords, noise)
            is_random = next_numbers() != undisturbed
        factors = fit.prior.covering(fit.model.active).factors
        shared = sum(factor.factor.numel() for factor in factors if isinstance(factor, Joint))
        return max(sum(sizes) - shared, 0) + len(noise), is_random


def balanced_noise(pairs: int, size: int) -> Tensor:
    """Rows of exactly zero mean and unit covariance, so they integrate any quadratic exactly."""
    noise = torch.randn(pairs, size, dtype=torch.float64, device="cpu")
    root = torch.linalg.cholesky(noise.T @ noise / pairs)
    noise = torch.linalg.solve_triangular(root, noise.T, upper=False).T
    return torch.cat([noise, -noise])


def _side_by_side(draw: Callable[[Tensor], Any], noise: Tensor) -> tuple[Tensor, Tensor]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        return torch.vmap(draw)(noise)


def _total(trace: Trace, counts: Callable[[Message], bool] = lambda _: True) -> Any:
    sites = (site for site in trace.nodes.values() if site["type"] == "sample")
    return sum(site["log_prob_sum"] for site in sites if counts(site))


class _FromNoise(Messenger):
    """Each Gaussian site of a guide takes the next entries of `noise` for its draw."""

    def __init__(self, noise: Tensor) -> None:
        super().__init__()
        self.noise, self.used = noise, 0

    def _pyro_sample(self, msg: Message) -> None:
        gaussian = msg["fn"]
        if site_is_subsample(msg) or isinstance(gaussian, dist.Delta):
            return
        gaussian = getattr(gaussian, "normal", gaussian)  # of `AutoMeanField`
        loc, start = gaussian.mean.detach(), self.used
        self.used += loc.numel()
        noise = self.noise[start : self.used].to(loc).view(loc.shape)
        if not isinstance(gaussian, dist.MultivariateNormal):
            msg["value"] = loc + gaussian.stddev.detach() * noise
            return
        # Its own `log_prob` would copy the factor for each draw under vmap.
        root = gaussian.scale_tril.detach()
        density = -(noise.square() + math.log(2 * math.pi)) / 2 - root.diagonal().log()
        msg["value"] = loc + root @ noise
        msg["fn"] = dist.Delta(msg["value"], density.sum(), event_dim=1)
