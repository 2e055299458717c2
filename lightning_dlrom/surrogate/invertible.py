"""A surrogate that can be inverted, and moved to other meshes without losing that."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_dlrom.errors import InputError
from lightning_dlrom.nn.invertible import Bounds, Composition, Householder, MonotoneActivation, OnBasis
from lightning_dlrom.surrogate.forward import Surrogate

if TYPE_CHECKING:
    from lightning_dlrom.spaces import Space


class Certificate(NamedTuple):
    """What holds by construction for all inputs, in the norm of the input space.

    Attributes:
        layers: The monotonicity and Lipschitz constants of each layer.
        lower: ‖F(x) − F(y)‖ ≥ this · ‖x − y‖.
        upper: ‖F(x) − F(y)‖ ≤ this · ‖x − y‖.
    """

    layers: list[Bounds]
    lower: float
    upper: float


def require_lumped(space: "Space") -> None:
    """Refuse a space in which a pointwise activation is not monotone."""
    if space.gram.count_nonzero() > space.size:
        raise InputError(
            "A pointwise activation is monotone only in lumped L2, and this space's Gram matrix is not diagonal. "
            "Lump it, or leave the activation out."
        )


class InvertibleSurrogate(Surrogate):
    """F, with its inverse, log-determinant and certificate."""

    kind = "invertible"
    network: Composition

    def inverse(self, u: Any, tolerance: float | None = None, max_iterations: int = 2000) -> Any:
        """F⁻¹(u), differentiated implicitly. Raises if the iteration does not converge.

        Args:
            u: One solution or a batch.
            tolerance: The relative change at which each layer's iteration stops; by default, round-off.
            max_iterations: For each layer.

        Returns:
            Inputs of shape (*batch, *input shape).
        """
        inverse = partial(self.network.inverse, tolerance=tolerance, max_iterations=max_iterations)
        return self._inputs.shaped(*self._mapped(inverse, *self._outputs.flat(u)))

    def log_det(self, x: Any) -> Any:
        """The exact log |det| of F's Jacobian at each sample.

        Args:
            x: Inputs of shape (*batch, *input shape).

        Returns:
            Numbers in the shape of the batch.
        """
        values, leading = self._mapped(self.network.log_det, *self._inputs.flat(x))
        return values.reshape(leading)

    def _mapped(self, function: Callable[[Tensor], Tensor], flat: Any, leading: Any) -> tuple[Any, tuple[int, ...]]:
        """A map of flat tensors, for flat rows of either kind; and the batch's own shape."""
        rows = flat if isinstance(flat, Tensor) else torch.from_numpy(flat).to(next(self.buffers()).device)
        value = function(rows)
        value = value.to(torch.promote_types(value.dtype, rows.dtype))
        return value if isinstance(flat, Tensor) else value.numpy(force=True), leading

    @property
    def certificate(self) -> Certificate:
        """Monotonicity of each layer, and the bilipschitz constants of the whole."""
        layers = self.network.bounds()
        return Certificate(layers, math.prod(b.lower for b in layers), math.prod(b.upper for b in layers))

    def on(self, inputs: "Space | None" = None, outputs: "Space | None" = None) -> "InvertibleSurrogate":
        """P_V F|_V, layer by layer, on another mesh of the same domain. The certificate holds there too.

        Args:
            inputs: V, with the same kind of inner product as `input_space`.
            outputs: V with another norm, if errors are to be measured in one.

        Returns:
            The operator on V, without an error bound.
        """
        from lightning_dlrom.spaces.evaluation import project

        space = inputs or outputs or self.input_space
        network = copy.deepcopy(self.network)
        for block in network.blocks:
            if isinstance(block, MonotoneActivation):
                require_lumped(space)
            elif isinstance(block, OnBasis):
                like = block.basis
                basis = project(like.double().cpu().numpy(), self.input_space, space)
                block.place(_within_unit_norm(basis, space, isinstance(block, Householder)), space.gram)
                block.to(like)
        moved = super().on(space, outputs or space)
        return InvertibleSurrogate(
            network, moved.guard, moved.info, None, moved.derived, moved.bottleneck, moved.stored_law
        )


def _within_unit_norm(basis: Any, space: "Space", is_mirror: bool) -> Any:
    """A projected basis, shrunk in any direction in which meshes that are not nested left ‖E‖ above 1."""
    values, vectors = np.linalg.eigh(basis.T @ (space.gram @ basis))
    # The projection of a smooth function keeps nearly all its norm, and never gains any.
    if not 0.25 < values[-1] < 2 and not (is_mirror and 1e-6 < values[-1] < 2):
        raise InputError(
            "The space does not have the operator's inner product, or is too coarse to hold its basis. Build it as "
            "the input space was, for example with lightning_dlrom.spaces.laplace.with_h1_norm."
        )
    return basis @ (vectors / np.sqrt(np.maximum(values, 1.0))) @ vectors.T
