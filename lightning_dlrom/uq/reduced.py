"""A surrogate as a map of the law's standard normal coordinates, skipping the mesh where that is exact."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri
from scipy.stats.qmc import Sobol
from torch import Tensor, nn

from lightning_dlrom.nn.bases import Analysis, Logarithm, Synthesis
from lightning_dlrom.nn.samplers import ConditionalSampler, Exp, MappedSampler, Sampler, SeriesSampler
from lightning_dlrom.spaces import Array
from lightning_dlrom.surrogate import Surrogate

# Later coordinates matter too little for even spacing to help.
SOBOL_DIMENSIONS = 64


@dataclass(frozen=True)
class ReducedMap:
    """ξ ↦ offset + coefficients(ξ) · basis.

    Attributes:
        coefficients: A torch map of batches of ξ.
        sampler: ξ to inputs.
        basis: One row for each coefficient; None if the coefficients are the flat solution itself.
        offset: Flat.
        width: The most numbers that one sample takes on the way.
    """

    coefficients: Callable[[Tensor], Tensor]
    sampler: Sampler
    basis: Array | None
    offset: Array | float
    width: int

    @classmethod
    def of(cls, forward: Surrogate | Callable[[Array], Array], sampler: Sampler) -> "ReducedMap":
        """From a surrogate, or from any function of flat rows of inputs."""
        size = sampler(torch.zeros(1, sampler.dimension, dtype=torch.float64)).shape[1]
        if not isinstance(forward, Surrogate):

            def coefficients(xi: Tensor) -> Tensor:
                return torch.as_tensor(
                    np.asarray(forward(sampler(xi).detach().numpy()), np.float64).reshape(len(xi), -1)
                )

            return cls(coefficients, sampler, None, 0.0, max(size, 256))

        network = copy.deepcopy(forward.network).cpu()
        layers = list(network) if isinstance(network, nn.Sequential) else [network]
        basis, offset, width = None, np.zeros(()), max(size, forward.output_space.size)
        if isinstance(last := layers[-1], Synthesis):
            basis, offset = last.affine()
            layers, width = layers[:-1], max(size, len(basis))
        source = sampler
        lognormal = isinstance(sampler, MappedSampler) and isinstance(sampler.layer, Exp)
        if lognormal and isinstance(logarithm := layers[0], Logarithm) and logarithm.mask.all():
            source, layers = sampler.sampler, layers[1:]  # type: ignore[assignment]
        affine = isinstance(source, SeriesSampler | ConditionalSampler)
        if affine and isinstance(first := layers[0], Analysis) and basis is not None:
            # Two linear maps with the mesh between them are one small one.
            layers[0], width = first.after(source, sampler.dimension), max(sampler.dimension, len(basis))
        else:
            layers.insert(0, source)
        return cls(nn.Sequential(*layers), sampler, basis, offset, max(width, 256))

    def narrowed(self, kept: int = 16) -> "ReducedMap":
        """This map of only the few directions of ξ that it depends on; or itself, if that would gain little.

        The new coordinates η are standard normal too, and start with the first `kept` of ξ. The new map's
        sampler gives ξ = ηQ, for orthonormal rows Q.
        """
        layers = list(self.coefficients) if isinstance(self.coefficients, nn.Sequential) else [None]
        first, dimension = layers[0], self.sampler.dimension
        if not isinstance(first, Analysis) or self.basis is None or dimension <= 2 * (kept + len(first.weight)):
            return self
        rest = torch.linalg.svd(first.weight[:, kept:].double(), full_matrices=False).Vh
        rows = torch.block_diag(torch.eye(kept).to(rest), rest).numpy()
        sampler = SeriesSampler(np.zeros(dimension), rows)
        narrow = nn.Sequential(first.after(sampler, len(rows)), *layers[1:])
        return replace(self, coefficients=narrow, sampler=sampler, width=max(len(rows), len(self.basis), 256))

    def reduced(self, xi: Array) -> Array:
        """The coefficients for rows of ξ."""
        with torch.no_grad():
            return self.coefficients(torch.from_numpy(xi)).double().numpy()

    def expand(self, coefficients: Array) -> Array:
        """Flat solutions."""
        return coefficients if self.basis is None else coefficients @ self.basis + self.offset

    def observed(self, matrix: Any) -> Callable[[Tensor], Tensor]:
        """ξ ↦ matrix · solution, differentiable if the surrogate is."""
        weight = torch.from_numpy(matrix.toarray().T if self.basis is None else (matrix @ self.basis.T).T.copy())
        bias = torch.from_numpy(matrix @ np.broadcast_to(self.offset, matrix.shape[1]))
        return lambda xi: torch.addmm(bias, self.coefficients(xi).double(), weight)

    def inputs(self, xi: Array) -> Array:
        """Flat inputs for rows of ξ."""
        with torch.no_grad():
            return self.sampler(torch.from_numpy(xi)).numpy()

    def points(self, count: int, rng: np.random.Generator) -> Iterator[Array]:
        """`count` standard normal ξ, a power of two, in blocks: scrambled Sobol points in the leading coordinates."""
        leading = min(self.sampler.dimension, SOBOL_DIMENSIONS)
        engine, block = Sobol(leading, rng=rng), min(count, 2 ** max(0, int(np.log2(2**20 / self.width))))
        for _ in range(count // block):
            xi = np.empty((block, self.sampler.dimension))
            xi[:, :leading] = ndtri(engine.random(block) + 2.0**-31)
            xi[:, leading:] = rng.standard_normal((block, self.sampler.dimension - leading))
            yield xi
