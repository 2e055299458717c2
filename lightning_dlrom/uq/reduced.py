"""A surrogate as a map of the law's standard normal coordinates, skipping the mesh where that is exact.

Any network will do. One that is a sequence of layers is quicker if those at its ends have some of these methods:

- `folded_after(before, dimension)`: this layer after the module `before` as one module of ξ, or None if it cannot be.
- `input_directions()`: rows Q such that the layer depends on x only through xQᵀ.
- `as_affine_map()`: float64 arrays (B, b) such that the layer is c ↦ cB + b.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri
from scipy.stats.qmc import Sobol
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from lightning_dlrom.nn.networks import layers_of
from lightning_dlrom.nn.samplers import Sampler, SeriesSampler
from lightning_dlrom.spaces import Array
from lightning_dlrom.surrogate import Surrogate

# Later coordinates matter too little for even spacing to help.
SOBOL_DIMENSIONS = 64
# About the width of a hidden layer.
MIN_WIDTH = 256
# Shortcuts are tried on so many samples. They may differ from the network by this share of its outputs' range, and
# by ten roundings of float32.
CHECK_SAMPLES, CHECK_SHARE, CHECK_ROUNDING = 4, 1e-3, 1e-6
# The operations in matrix products that a core does in some ten seconds, and the range of the samples that they buy.
OPERATIONS, FEWEST_SAMPLES, MOST_SAMPLES = 2**39, 2**12, 2**17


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
        """From a surrogate, or from any function.

        Args:
            forward: A surrogate, or a map of arrays from shape (N, input dofs) to (N, output dofs).
            sampler: The law, such as `rom.law.sampler` or `law.sampler(space)`.

        Returns:
            The map of ξ, with the shortcuts that give the same answers.
        """
        size = sampler(torch.zeros(1, sampler.dimension, dtype=torch.float64)).shape[1]
        if not isinstance(forward, Surrogate):

            def coefficients(xi: Tensor) -> Tensor:
                return torch.as_tensor(
                    np.asarray(forward(sampler(xi).detach().numpy()), np.float64).reshape(len(xi), -1)
                )

            return cls(coefficients, sampler, None, 0.0, max(size, MIN_WIDTH))

        network = copy.deepcopy(forward.network).cpu()
        whole = cls(
            nn.Sequential(sampler, network), sampler, None, 0.0, max(size, forward.output_space.size, MIN_WIDTH)
        )
        layers, basis, offset = layers_of(network), None, 0.0
        if (affine := _offered(layers[-1], "as_affine_map")) is not None:
            layers, (basis, offset) = layers[:-1], affine
        front: nn.Module = sampler
        while layers and (folded := _offered(layers[0], "folded_after", front, sampler.dimension)) is not None:
            front, layers = folded, layers[1:]
        widths = front(torch.zeros(1, sampler.dimension, dtype=torch.float64)).shape[1], sampler.dimension, MIN_WIDTH
        width = whole.width if basis is None else max(len(basis), *widths)
        short = cls(nn.Sequential(front, *layers), sampler, basis, offset, width)
        # A subclass or a hook can make a layer differ from what it says of itself.
        return short if short._agrees_with(whole) else whole

    def _agrees_with(self, other: "ReducedMap") -> bool:
        xi = np.random.default_rng(0).standard_normal((CHECK_SAMPLES, self.sampler.dimension))
        ours, theirs = (reduced.expand(reduced.reduced(xi)) for reduced in (self, other))
        allowed = CHECK_SHARE * np.ptp(theirs, axis=0).max() + CHECK_ROUNDING * np.abs(theirs).max()
        return bool(np.abs(ours - theirs).max() <= allowed)

    def narrowed(self, kept: int = 16) -> "ReducedMap":
        """This map of only the few directions of ξ that it depends on; or itself, if that would gain little.

        The new coordinates η are standard normal too, and start with the first `kept` of ξ. The new map's
        sampler gives ξ = ηQ, for orthonormal rows Q.
        """
        (first, *others), dimension = layers_of(self.coefficients), self.sampler.dimension
        directions = _offered(first, "input_directions")
        if directions is None or self.basis is None or dimension <= 2 * (kept + len(directions)):
            return self
        rest = torch.linalg.svd(directions[:, kept:], full_matrices=False).Vh
        rows = torch.block_diag(torch.eye(kept).to(rest), rest).numpy()
        sampler = SeriesSampler(np.zeros(dimension), rows)
        if (front := _offered(first, "folded_after", sampler, len(rows))) is None:
            return self
        width = max(len(rows), len(self.basis), MIN_WIDTH)
        return replace(self, coefficients=nn.Sequential(front, *others), sampler=sampler, width=width)

    def affordable_samples(self) -> int:
        """A power of two of samples that takes seconds. It is counted, not timed, so that a seed fixes the results."""
        with FlopCounterMode(display=False) as counter:
            self.reduced(np.zeros((1, self.sampler.dimension)))
        count = np.clip(OPERATIONS / max(1, counter.get_total_flops()), FEWEST_SAMPLES, MOST_SAMPLES)
        return int(2 ** int(np.log2(count)))

    def reduced(self, xi: Array) -> Array:
        """The coefficients, of shape (N, n), for ξ of shape (N, dimension)."""
        with torch.no_grad():
            return self.coefficients(torch.from_numpy(xi)).double().numpy()

    def expand(self, coefficients: Array) -> Array:
        """Flat solutions, of shape (N, dofs), for coefficients of shape (N, n)."""
        return coefficients if self.basis is None else coefficients @ self.basis + self.offset

    def observed(self, matrix: Any) -> Callable[[Tensor], Tensor]:
        """ξ ↦ matrix · solution for a sparse matrix with a row for each observation; differentiable if this is."""
        weight = torch.from_numpy(matrix.toarray().T if self.basis is None else (matrix @ self.basis.T).T.copy())
        bias = torch.from_numpy(matrix @ np.broadcast_to(self.offset, matrix.shape[1]))
        return lambda xi: torch.addmm(bias, self.coefficients(xi).double(), weight)

    def inputs(self, xi: Array) -> Array:
        """Flat inputs, of shape (N, input dofs), for ξ of shape (N, dimension)."""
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


def _offered(layer: Any, shortcut: str, *arguments: Any) -> Any:
    """What the layer's method of that name gives, or None if it has no such method."""
    method = getattr(layer, shortcut, None)
    return None if method is None else method(*arguments)
