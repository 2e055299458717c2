"""Many preconditioned Crank-Nicolson (pCN) chains at once, with delayed acceptance."""

import torch
from torch import Tensor

from lightning_dlrom.uq.laplace import Laplace, Residual, objective


class Chains:
    """pCN about a Gaussian reference: the prior for plain pCN, or a Laplace approximation.

    In the reference's whitened coordinates a proposal is w′ = √(1 − β²) w + β η.

    Args:
        residual: Gives the likelihood.
        reference: The Gaussian that proposals leave invariant.
        start: One ξ for each chain.
        generator: The source of randomness.

    Attributes:
        step_size: β.
    """

    def __init__(self, residual: Residual, reference: Laplace, start: Tensor, generator: torch.Generator) -> None:
        self.residual, self.reference, self.generator, self.step_size = residual, reference, generator, 0.5
        self.white = reference.whiten(start)
        self.excess = self._excess(self.white)

    @property
    def xi(self) -> Tensor:
        """Where the chains are."""
        return self.reference.colour(self.white)

    def _excess(self, white: Tensor) -> Tensor:
        """−log of the posterior's density relative to the reference."""
        return objective(self.residual, self.reference.colour(white)) - white.square().sum(dim=1) / 2

    def _uniform(self) -> Tensor:
        return torch.rand(len(self.white), dtype=self.white.dtype, generator=self.generator)

    def move(self, log_ratio: Tensor, white: Tensor, excess: Tensor) -> Tensor:
        """Accept or reject a proposal for each chain, by Metropolis's rule. Returns which were accepted."""
        accepted = self._uniform().log() < log_ratio
        self.white, self.excess = (
            torch.where(accepted[:, None], white, self.white),
            torch.where(accepted, excess, self.excess),
        )
        return accepted

    def step(self) -> Tensor:
        """One Metropolis step of every chain. Returns which were accepted."""
        # A few short steps free the chains that sit where the reference fits badly.
        beta = torch.where(self._uniform() < 0.2, 0.25, 1.0).to(self.white)[:, None] * self.step_size
        noise = torch.randn(self.white.shape, generator=self.generator)
        white = torch.addcmul((1 - beta**2).sqrt() * self.white, beta, noise)
        excess = self._excess(white)
        return self.move(self.excess - excess, white, excess)

    def warm_up(self, steps: int) -> None:
        """Steps that also tune β, towards an acceptance rate of 40%."""
        for step in range(steps):
            rate = float(self.step().double().mean())
            self.step_size = min(1.0, self.step_size * 2.0 ** ((rate - 0.4) / (1 + step / 20) ** 0.5))


class DelayedAcceptance:
    """Lets cheap chains propose, and corrects them with the true likelihood, so that the posterior is exact.

    Args:
        chains: On the surrogate's posterior.
        true_residual: Gives the true likelihood. It is called once for each chain in a `step`.
        between: Cheap steps in a proposal.
    """

    def __init__(self, chains: Chains, true_residual: Residual, between: int) -> None:
        self.chains, self.true_residual, self.between = chains, true_residual, between
        self.gap = self._gap()

    def _gap(self) -> Tensor:
        xi = self.chains.xi
        return objective(self.true_residual, xi) - objective(self.chains.residual, xi)

    def step(self) -> Tensor:
        """One corrected step of every chain. Returns which were accepted."""
        chains = self.chains
        before = chains.white, chains.excess
        for _ in range(self.between):
            chains.step()
        gap, proposal = self._gap(), (chains.white, chains.excess)
        chains.white, chains.excess = before
        accepted = chains.move(self.gap - gap, *proposal)
        self.gap = torch.where(accepted, gap, self.gap)
        return accepted
