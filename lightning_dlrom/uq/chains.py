"""Many Markov chains at once: on a cheap posterior, and on the true one with the cheap one's draws as proposals."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_dlrom.uq.laplace import Mixture
from lightning_dlrom.uq.likelihood import Residual, in_blocks, normal, objective, uniform

# A fifth of the steps are a quarter as long, to free the chains that sit where the reference fits badly.
SHORT_SHARE, SHORT_LENGTH = 0.2, 0.25
# Half of the proposals draw their Gaussian afresh, and the others explore their own.
JUMP_SHARE = 0.5
# Between the best rates for a random walk in one dimension and in many.
TARGET_ACCEPTANCE = 0.4
# The tuning of β slows down over about so many steps.
TUNING_STEPS = 20


class Chains:
    """Preconditioned Crank-Nicolson (pCN) chains about a mixture q of Gaussians, which jump between its parts.

    A state is a part k and whitened coordinates w in it. A proposal is w′ = √(1 − β²) w + β η, in the same part or
    in one drawn by weight. That leaves q invariant, so the ratio of posterior to q decides whether it is accepted.

    Args:
        residual: Gives the likelihood.
        reference: q: the prior for plain pCN, or Laplace approximations.
        start: One ξ for each chain.
        generator: The source of randomness.

    Attributes:
        step_size: β.
    """

    def __init__(self, residual: Residual, reference: Mixture, start: Tensor, generator: torch.Generator) -> None:
        self.residual, self.reference, self.generator, self.step_size = residual, reference, generator, 0.5
        shares = in_blocks(reference.log_terms, start).softmax(dim=1)
        self.part = torch.multinomial(shares, 1, generator=generator)[:, 0]
        self.white = reference.whiten(start, self.part)
        self.excess = self._excess(self.white, self.part)

    @property
    def xi(self) -> Tensor:
        """Where the chains are."""
        return self.reference.colour(self.white, self.part)

    def _excess(self, white: Tensor, part: Tensor) -> Tensor:
        """−log of the posterior's density relative to the reference."""
        xi = self.reference.colour(white, part)
        if len(self.reference.parts) == 1:
            return objective(self.residual, xi) - white.square().sum(dim=1) / 2
        return objective(self.residual, xi) + self.reference.log_density(xi)

    def step(self, jumps: bool = True) -> Tensor:
        """One Metropolis step of every chain. Returns which were accepted."""
        (count, dimension), part = self.white.shape, self.part
        if jumps and len(self.reference.parts) > 1:
            jumping = uniform(count, self.generator) < JUMP_SHARE
            part = torch.where(jumping, self.reference.choose(count, self.generator), part)
        short = uniform(count, self.generator) < SHORT_SHARE
        beta = torch.where(short, SHORT_LENGTH, 1.0).to(self.white)[:, None] * self.step_size
        white = torch.addcmul((1 - beta**2).sqrt() * self.white, beta, normal(count, dimension, self.generator))
        excess = self._excess(white, part)
        accepted = uniform(count, self.generator).log() < self.excess - excess
        self.white, self.part = (
            torch.where(accepted[:, None], white, self.white),
            torch.where(accepted, part, self.part),
        )
        self.excess = torch.where(accepted, excess, self.excess)
        return accepted

    def tune(self, steps: int) -> None:
        """Steps that tune β. They make no jumps, so each chain settles into its own mode before it can leave."""
        for step in range(steps):
            miss = float(self.step(jumps=False).double().mean()) - TARGET_ACCEPTANCE
            self.step_size = min(1.0, self.step_size * 2.0 ** (miss / (1 + step / TUNING_STEPS) ** 0.5))


class ExactChains:
    """Delayed acceptance (Christen and Fox 2005) whose first stage is a fresh draw from the cheap posterior.

    So a chain can reach any mode in one step, and the true likelihood sets the modes' weights too.

    Args:
        propose: Gives so many draws of the cheap posterior, and log(cheap likelihood / true likelihood) of each.
        count: Of chains.
        generator: The source of randomness.

    Attributes:
        xi: Where the chains are.
    """

    def __init__(self, propose: Callable[[int], tuple[Tensor, Tensor]], count: int, generator: torch.Generator) -> None:
        self.propose, self.generator = propose, generator
        self.xi, self.gap = propose(count)

    def step(self) -> Tensor:
        """One step of every chain, at one true solve each. Returns which were accepted."""
        xi, gap = self.propose(len(self.xi))
        accepted = uniform(len(xi), self.generator).log() < self.gap - gap
        self.xi, self.gap = torch.where(accepted[:, None], xi, self.xi), torch.where(accepted, gap, self.gap)
        return accepted
