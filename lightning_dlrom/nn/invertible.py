"""Invertible maps of a discrete function space (Furuya et al. 2024), on batches of flat samples."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_dlrom.errors import SolverError
from lightning_dlrom.nn.contractions import Contractions


class Bounds(NamedTuple):
    """For one layer F and all x, y, in the space's norm.

    Attributes:
        monotonicity: ⟨F(x) − F(y), x − y⟩ ≥ this · ‖x − y‖². A reflection has −1.
        lower: ‖F(x) − F(y)‖ ≥ this · ‖x − y‖.
        upper: ‖F(x) − F(y)‖ ≤ this · ‖x − y‖.
    """

    monotonicity: float
    lower: float
    upper: float


class Block(nn.Module):
    """An invertible map."""

    def inverse(self, y: Tensor, tolerance: float | None = None, max_iterations: int = 2000) -> Tensor:
        """The x that is mapped to y."""
        raise NotImplementedError

    def log_det(self, x: Tensor) -> Tensor:
        """log |det| of the Jacobian at each sample."""
        raise NotImplementedError

    def bounds(self) -> list[Bounds]:
        """What holds for each layer in it."""
        raise NotImplementedError


class OnBasis(Block):
    """A block that acts through E (x ↦ ⟨x, φᵢ⟩) and D (c ↦ Σ cᵢφᵢ), where ‖E‖ = ‖D‖ ≤ 1."""

    basis: Tensor
    dual: Tensor
    overlap: Tensor

    def place(self, basis: Any, gram: Any) -> None:
        """Take the φᵢ as the columns of an array, in a space with that Gram matrix."""
        dual = gram @ basis
        for name, array in {"basis": basis, "dual": dual, "overlap": basis.T @ dual}.items():
            self.register_buffer(name, torch.tensor(array, dtype=torch.float64))


class ResidualLayers(OnBasis):
    """(Id + D∘NN_T∘E)∘…∘(Id + D∘NN₁∘E). All the work is on coefficients, so its cost does not grow with the mesh."""

    def __init__(self, networks: Contractions) -> None:
        super().__init__()
        self.networks = networks

    def forward(self, x: Tensor) -> Tensor:
        start = x @ self.dual
        return torch.addmm(x, self._changes(start, self.networks.weights())[-1], self.basis.T)

    def _changes(self, start: Tensor, weights: list[Any]) -> list[Tensor]:
        """The coefficients that have been added before each layer, and after the last."""
        added = [torch.zeros_like(start)]
        for layers in weights:
            added.append(added[-1] + self.networks(torch.addmm(start, added[-1], self.overlap), layers))
        return added

    def inverse(self, y: Tensor, tolerance: float | None = None, max_iterations: int = 2000) -> Tensor:
        """Undo each layer by c ← target − (E D) NN(c), until c changes by `tolerance` of its size."""
        target, removed = y @ self.dual, torch.zeros((), dtype=y.dtype, device=y.device)
        for layers in reversed(self.networks.weights()):
            with torch.no_grad():
                fixed = self._fixed_point(target, layers, tolerance, max_iterations)
            if torch.is_grad_enabled() and any(x.requires_grad for x in (target, *self.parameters())):
                # One Newton step from the solution leaves its value, and gives it the implicit gradient.
                with torch.no_grad():
                    slope = self._slope(fixed, layers)
                defect = fixed + self.networks(fixed, layers) @ self.overlap - target
                fixed = fixed - torch.linalg.solve(slope, (defect - defect.detach())[..., None])[..., 0]
            removed, target = removed + self.networks(fixed, layers), fixed
        return y - removed @ self.basis.T

    def _fixed_point(self, target: Tensor, layers: Any, tolerance: float | None, max_iterations: int) -> Tensor:
        precision = torch.finfo(target.dtype).eps
        size = target.norm(dim=1) + self.networks.scale
        current, best = target, torch.full_like(size, math.inf)
        for _ in range(max_iterations):
            # Damped, since whole steps ring where a network is near δ·Id.
            step = target - self.networks(current, layers) @ self.overlap - current
            current, change = current + 0.75 * step, step.norm(dim=1) / size
            # By default, go on until round-off stops the contraction.
            done = (
                change <= tolerance
                if tolerance
                else (change <= precision) | ((change >= best) & (change < 64 * precision))
            )
            best = torch.where(done, 0.0, torch.minimum(best, change))
            if done.all():
                return current
        raise SolverError(
            f"The inverse did not converge in {max_iterations} iterations (it changes by {float(change.max()):.1e}). "
            "Check that the input is finite, or raise max_iterations or the tolerance."
        )

    def _slope(self, c: Tensor, layers: Any) -> Tensor:
        return torch.eye(len(self.overlap)).to(c) + self.overlap @ self.networks.jacobian(c, layers)

    def log_det(self, x: Tensor) -> Tensor:
        # det(I + D J E) = det(I + E D J), which is N × N.
        start, weights = x @ self.dual, self.networks.weights()
        pairs = zip(self._changes(start, weights), weights, strict=False)
        return torch.stack([self._slope(start + a @ self.overlap, layers).slogdet()[1] for a, layers in pairs]).sum(
            dim=0
        )

    def bounds(self) -> list[Bounds]:
        delta = self.networks.delta
        return [Bounds(1 - delta, 1 - delta, 1 + delta)] * self.networks.count


class Householder(OnBasis):
    """x ↦ x − 2⟨x, e⟩e, for the one basis function e, normalised. It is its own inverse."""

    def forward(self, x: Tensor) -> Tensor:
        return x - 2 * (x @ self.dual / self.overlap) @ self.basis.T

    def inverse(self, y: Tensor, tolerance: float | None = None, max_iterations: int = 2000) -> Tensor:
        return self(y)

    def log_det(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x))

    def bounds(self) -> list[Bounds]:
        return [Bounds(-1.0, 1.0, 1.0)]


class PositiveLinear(OnBasis):
    """x ↦ a (x + D K E x), with a > 0 and K = BBᵀ + C − Cᵀ − δ·Id, so that ⟨Ax, x⟩ ≥ a (1 − δ)‖x‖² (Lemma 2)."""

    def __init__(self, size: int, delta: float, gain: float = 1.0) -> None:
        super().__init__()
        self.delta = delta
        self.log_gain = nn.Parameter(torch.tensor([math.log(gain)]))
        self.root = nn.Parameter(delta**0.5 * torch.eye(size))
        self.twist = nn.Parameter(torch.zeros(size, size))

    def _matrix(self) -> Tensor:
        return (
            self.root @ self.root.T + self.twist - self.twist.T - self.delta * torch.eye(len(self.root)).to(self.root)
        )

    def _slope(self) -> Tensor:
        return torch.eye(len(self.root)).to(self.root) + self._matrix() @ self.overlap

    def forward(self, x: Tensor) -> Tensor:
        return self.log_gain.exp() * (x + x @ self.dual @ self._matrix().T @ self.basis.T)

    def inverse(self, y: Tensor, tolerance: float | None = None, max_iterations: int = 2000) -> Tensor:
        y = y / self.log_gain.exp()
        return y - y @ self.dual @ torch.linalg.solve(self._slope(), self._matrix()).T @ self.basis.T

    def log_det(self, x: Tensor) -> Tensor:
        return (x.shape[1] * self.log_gain + self._slope().slogdet()[1]).expand(len(x))

    def bounds(self) -> list[Bounds]:
        gain, matrix = float(self.log_gain.detach().exp()), self._matrix().detach().double()
        lowest = gain * (1 + min(0.0, float(torch.linalg.eigvalsh((matrix + matrix.T) / 2)[0])))
        return [Bounds(lowest, lowest, gain * (1 + float(torch.linalg.matrix_norm(matrix, 2))))]


class MonotoneActivation(Block):
    """s ↦ a·s below 0 and b·s above, at each dof, with a, b > 0 (Proposition 2).

    It is monotone only where the Gram matrix is diagonal, as in lumped L2.
    """

    def __init__(self) -> None:
        super().__init__()
        self.log_slopes = nn.Parameter(torch.zeros(2))

    def _logs(self, x: Tensor) -> Tensor:
        return torch.where(x < 0, self.log_slopes[0], self.log_slopes[1])

    def forward(self, x: Tensor) -> Tensor:
        return x * self._logs(x).exp()

    def inverse(self, y: Tensor, tolerance: float | None = None, max_iterations: int = 2000) -> Tensor:
        return y / self._logs(y).exp()

    def log_det(self, x: Tensor) -> Tensor:
        return self._logs(x).sum(dim=1)

    def bounds(self) -> list[Bounds]:
        low, high = sorted(self.log_slopes.detach().exp().tolist())
        return [Bounds(low, low, high)]


class Composition(Block):
    """Blocks in order. It is bilipschitz, though not always monotone."""

    def __init__(self, blocks: list[Block], latent_dim: int) -> None:
        super().__init__()
        self.blocks: Any = nn.ModuleList(blocks)
        self.latent_dim = latent_dim

    def _cast(self, x: Tensor) -> Tensor:
        return x.to(next(self.buffers()).dtype)

    def forward(self, x: Tensor) -> Tensor:
        x = self._cast(x)
        for block in self.blocks:
            x = block(x)
        return x

    def inverse(self, y: Tensor, tolerance: float | None = None, max_iterations: int = 2000) -> Tensor:
        y = self._cast(y)
        for block in reversed(self.blocks):
            y = block.inverse(y, tolerance, max_iterations)
        return y

    def log_det(self, x: Tensor) -> Tensor:
        x = self._cast(x)
        total = x.new_zeros(len(x))
        for block in self.blocks:
            total, x = total + block.log_det(x), block(x)
        return total

    def bounds(self) -> list[Bounds]:
        return [layer for block in self.blocks for layer in block.bounds()]
