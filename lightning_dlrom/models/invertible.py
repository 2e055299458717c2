"""An operator that is invertible by construction, on every mesh (Furuya et al. 2024)."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.assessment.errors import Approximation, on_arrays, projection
from lightning_dlrom.assessment.invertibility import Invertibility, require_one_space
from lightning_dlrom.assessment.trust import calibrated
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.base import Batch, SurrogateModule
from lightning_dlrom.models.loss import Loss
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.nn.bases import SquaredNorm
from lightning_dlrom.nn.contractions import Activation, Contractions
from lightning_dlrom.nn.invertible import (
    Block,
    Composition,
    Householder,
    MonotoneActivation,
    OnBasis,
    PositiveLinear,
    ResidualLayers,
)
from lightning_dlrom.snapshots import Snapshots, Split
from lightning_dlrom.spaces import Array
from lightning_dlrom.spaces.laplace import laplacian_modes
from lightning_dlrom.spectra import pod
from lightning_dlrom.surrogate import InvertibleSurrogate, Surrogate
from lightning_dlrom.surrogate.invertible import require_lumped


@dataclass(frozen=True)
class Layers:
    """The residual layers Id + D∘NN∘E.

    Args:
        count: How many.
        delta: δ < 1, the Lipschitz bound of each network.
        width: Of each network's hidden layers; even.
        depth: Hidden layers of each network.
        activation: GroupSort, or a spline of ReCU units.
    """

    count: int = 8
    delta: float = 0.7
    width: int = 128
    depth: int = 1
    activation: Activation = "groupsort"

    def __post_init__(self) -> None:
        if not (0 < self.delta < 1 and self.count >= 1 and self.depth >= 1 and self.width >= 2 and self.width % 2 == 0):
            raise InputError(
                f"Invertibility needs 0 < delta < 1, count and depth of at least 1, and an even width: {self}."
            )


class InvertibleOperator(SurrogateModule):
    """Learns x ↦ u as a composition of strongly monotone layers, so that one training gives the inverse too.

    The layers use the inner product of the input space. Errors are in the norm of the output space.

    Args:
        latent_dim: N, the size of the basis.
        basis: "kl" of the inputs, "pod" of the inputs and of u − x together, or "laplacian" eigenfunctions.
        layers: The residual layers.
        reflection: Start by reflecting the first basis function, for maps that reverse orientation.
        linear: Follow with a positive linear map.
        pointwise: End with a monotone activation at each dof. It needs a diagonal Gram matrix.
        check: Refuse snapshots that such an operator cannot fit.
    """

    networks: Composition

    def __init__(
        self,
        latent_dim: int = 12,
        basis: Literal["kl", "pod", "laplacian"] = "pod",
        layers: Layers = Layers(),
        reflection: bool = False,
        linear: bool = False,
        pointwise: bool = False,
        check: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.requested_dim, self.basis, self.layers, self.check = latent_dim, basis, layers, check
        self.reflection, self.linear, self.pointwise = reflection, linear, pointwise

    def _build(self, data: Any, dtype: torch.dtype) -> tuple[nn.Module, nn.Module, Plan]:
        snapshots: Snapshots = data.load()
        space, layers = snapshots.inputs.space, self.layers
        require_one_space(snapshots)
        if self.check:
            self._check(Invertibility.of_snapshots(snapshots))
        if self.pointwise:
            require_lumped(space)
        modes = self._modes(snapshots)
        size = modes.shape[1]
        scale = 0.3 * float(np.sqrt(np.mean(snapshots.inputs.norms**2)))
        residual = ResidualLayers(
            Contractions(layers.count, size, layers.width, layers.depth, layers.delta, scale, layers.activation)
        )
        placed = [*([Householder()] * self.reflection), residual, *([PositiveLinear(size, layers.delta)] * self.linear)]
        for block in placed:
            block.place(modes[:, :1] if isinstance(block, Householder) else modes, space.gram)
        blocks: list[Block] = [*placed, *([MonotoneActivation()] * self.pointwise)]
        norm = SquaredNorm(snapshots.outputs.space.gram, dtype)
        return (
            norm,
            Composition(blocks, size).to(dtype),
            Plan(steps=8000, batch_size=128, lr=1e-2, single_thread=space.size < 1000),
        )

    def _check(self, estimate: Invertibility) -> None:
        reachable = (1 - self.layers.delta) ** self.layers.count
        if estimate.lower < max(0.02 * estimate.upper, 0.0 if self.linear else reachable):
            cause = f"is far from invertible: it stretches differences by {estimate.lower:.2g} to {estimate.upper:.2g}"
        elif estimate.recovered < 0.3:
            cause = f"is far from invertible: its outputs explain only {estimate.recovered:.0%} of a leading input mode"
        elif estimate.remainder > 0.5 and not (self.linear or self.pointwise):
            cause = f"is not identity plus compact: it changes the input's fine modes by {estimate.remainder:.0%}"
        else:
            return
        raise InputError(
            f"These snapshots come from a map that {cause}. An invertible operator cannot fit them; use the DL-ROM "
            "(--model_class DLROM), or pass --model.check false to try all the same."
        )

    def _modes(self, snapshots: Snapshots) -> Array:
        """An orthonormal basis. It may be smaller than asked, if the data span less."""
        space, size = snapshots.inputs.space, self.requested_dim
        if not 1 <= size < space.size - 2:
            raise InputError(f"latent_dim must be from 1 to {space.size - 3} on this mesh, not {size}.")
        if self.basis == "laplacian":
            varying = np.abs(next(snapshots.inputs.blocks("train"))).max(axis=0)
            modes = laplacian_modes(space, size, np.flatnonzero(varying > 1e-12 * varying.max()))
            return modes @ np.linalg.inv(np.linalg.cholesky(modes.T @ (space.gram @ modes))).T
        if self.basis == "kl":
            return snapshots.inputs.spectrum(size).modes
        return pod(lambda: (rows for x, u in snapshots.blocks("train") for rows in (x, u - x)), space.gram, size).modes

    def encode(self, snapshots: Snapshots, split: Split) -> Batch:
        x, u = (np.concatenate(blocks) for blocks in zip(*snapshots.blocks(split, split == "train"), strict=True))
        norm, deviation = (snapshots.outputs.space.norm(rows) for rows in (u, u - snapshots.outputs.mean))
        arrays = {"x": x, "u": u, "factors": Loss().factors(norm, deviation, 1.0), "norm": norm, "deviation": deviation}
        return {
            name: torch.from_numpy(array).to(next(self.networks.parameters()).dtype) for name, array in arrays.items()
        }

    def _squared_errors(self, batch: Batch) -> Tensor:
        # Low precision would break the bounds that the certificate rests on.
        with torch.autocast(self.device.type, enabled=False):
            return self.codec(self.networks(batch["x"]) - batch["u"])

    def loss_of(self, batch: Batch) -> Tensor:
        return Loss.term(self._squared_errors(batch), batch["factors"], relative=True)

    def error_norms(self, batch: Batch) -> Batch:
        return {"rom": self._squared_errors(batch).sqrt()}

    def forward(self, x: Tensor) -> Tensor:
        """F on a batch, flat."""
        return self.networks(x.flatten(1))

    def approximations(self) -> dict[str, Approximation]:
        return {
            "pod": projection(self._trained_snapshots().outputs, self.latent_dim),
            "identity": lambda x, u: x,
            "rom": lambda x, u: on_arrays(self, self.device)(x),
        }

    def surrogate(self) -> Surrogate:
        snapshots, network = self._trained_snapshots(), self.copy_of(self.networks)[0].double()
        for block in network.blocks:  # type: ignore[union-attr]
            if isinstance(block, ResidualLayers):
                block.networks.fix()
            if isinstance(block, OnBasis):
                # Training rounded the basis to its own precision. The certificate needs it orthonormal again.
                modes, gram = block.basis.numpy(), snapshots.inputs.space.gram
                block.place(modes @ np.linalg.inv(np.linalg.cholesky(modes.T @ (gram @ modes))).T, gram)
        return calibrated(
            network, snapshots, InvertibleSurrogate, method="invertible operator", latent_dim=self.latent_dim
        )
