"""An operator that is invertible by construction, on every mesh (Furuya et al. 2024)."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.assessment.errors import Approximation
from lightning_dlrom.assessment.invertibility import Invertibility, require_one_space
from lightning_dlrom.data.batches import Batch
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.errors import InputError
from lightning_dlrom.models import calibration
from lightning_dlrom.models.base import SurrogateModule
from lightning_dlrom.models.loss import Loss
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.models.preparation import Encoded, Prepared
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
from lightning_dlrom.nn.networks import Codec
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Array
from lightning_dlrom.spaces.laplace import laplacian_modes
from lightning_dlrom.spectra import pod
from lightning_dlrom.surrogate import InvertibleSurrogate
from lightning_dlrom.surrogate.invertible import require_lumped

# These were set on the validation split of `recipes.semilinear`.
PLAN = Plan(steps=8000, batch_size=128, lr=1e-2, reason="for an invertible operator")
BENDING = 0.3  # the share of a typical input's norm at which the activations bend
SMALL_MESH = 1000  # dofs, below which a second thread gains nothing
# What the check refuses. Each lies between the semilinear map's value and those of Darcy's and of a fold.
LEAST_STRETCH, LEAST_RECOVERED, MOST_REMAINDER = 0.02, 0.3, 0.5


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
    loss, method, surrogate_class = Loss(), "invertible operator", InvertibleSurrogate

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
        if self.has_own_forward:
            raise InputError("An invertible operator's inverse and certificate hold only for its own `forward`.")
        self.requested_dim, self.basis, self.layers, self.check = latent_dim, basis, layers, check
        self.reflection, self.linear, self.pointwise = reflection, linear, pointwise

    def prepare(self, data: SnapshotDataModule, dtype: torch.dtype) -> Prepared:
        snapshots = data.load()
        space, layers = snapshots.inputs.space, self.layers
        if self.check:
            self._check(Invertibility.of_snapshots(snapshots))
        else:
            require_one_space(snapshots)
        if self.pointwise:
            require_lumped(space)
        modes = self._modes(snapshots)
        size = modes.shape[1]
        scale = BENDING * float(np.sqrt(np.mean(snapshots.inputs.norms**2)))
        residual = ResidualLayers(
            Contractions(layers.count, size, layers.width, layers.depth, layers.delta, scale, layers.activation)
        )
        placed = [*([Householder()] * self.reflection), residual, *([PositiveLinear(size, layers.delta)] * self.linear)]
        for block in placed:
            block.place(modes[:, :1] if isinstance(block, Householder) else modes, space.gram)
        blocks: list[Block] = [*placed, *([MonotoneActivation()] * self.pointwise)]
        codec = Codec.reshaping((space.size,), (space.size,), snapshots.outputs.balance()[0], dtype)
        plan = replace(PLAN, single_thread=space.size < SMALL_MESH)
        return Prepared(codec, Composition(blocks, size).to(dtype), plan, {})

    def _check(self, estimate: Invertibility) -> None:
        reachable = (1 - self.layers.delta) ** self.layers.count
        if estimate.lower < max(LEAST_STRETCH * estimate.upper, 0.0 if self.linear else reachable):
            cause = f"is far from invertible: it stretches differences by {estimate.lower:.2g} to {estimate.upper:.2g}"
        elif estimate.recovered < LEAST_RECOVERED:
            cause = f"is far from invertible: its outputs explain only {estimate.recovered:.0%} of a leading input mode"
        elif estimate.remainder > MOST_REMAINDER and not (self.linear or self.pointwise):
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
            return _orthonormal(modes, space.gram)
        if self.basis == "kl":
            return snapshots.inputs.spectrum(size).modes
        return pod(lambda: (rows for x, u in snapshots.blocks("train") for rows in (x, u - x)), space.gram, size).modes

    def network(self) -> nn.Module:
        return self.networks

    def squared_errors(self, batch: Batch, encoded: Encoded) -> dict[str, Tensor]:
        # Low precision would break the bounds that the certificate rests on.
        with torch.autocast(self.device.type, enabled=False):
            return {"rom": self.encoded.squared_norm(self.networks(encoded.x) - encoded.y)}

    def data_loss(self, batch: Batch, encoded: Encoded) -> Tensor:
        squared = self.squared_errors(batch, encoded)["rom"]
        return self.encoded.scales(self.loss).term(squared, encoded.sizes[:, 0], relative=True)

    def _baselines(self) -> dict[str, Approximation]:
        return {"identity": lambda x, u: x}

    def saved_network(self) -> nn.Module:
        space = self.snapshots.inputs.space if self.snapshots else calibration.spaces(self.calibration or {})[0]
        network = self.networks.double()
        for block in network.blocks:
            if isinstance(block, ResidualLayers):
                block.networks.fix()
            if isinstance(block, OnBasis):
                # Training rounded the basis to its own precision. The certificate needs it orthonormal again.
                block.place(_orthonormal(block.basis.numpy(), space.gram), space.gram)
        return network


def _orthonormal(modes: Array, gram: Any) -> Array:
    """Columns with the same span that are orthonormal in a Gram matrix."""
    return modes @ np.linalg.inv(np.linalg.cholesky(modes.T @ (gram @ modes))).T
