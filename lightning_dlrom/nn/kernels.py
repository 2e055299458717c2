"""The predictor of kernel regression."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

# Rows of a kernel matrix that are formed at once, so that a large batch needs little memory.
BLOCK_ROWS = 128


def _matern(shifted: Tensor, order: int) -> Tensor:
    r = (order * (shifted - 1).clamp_min(1e-30)).sqrt()  # The root has no gradient at 0.
    return (1 + r + r * r / 3 if order == 5 else 1 + r) * (-r).exp()


# Each radial profile ρ(r), as a function of 1 + r².
PROFILES: dict[str, Callable[[Tensor], Tensor]] = {
    "inverse multiquadric": lambda shifted: shifted.rsqrt_(),
    "squared exponential": lambda shifted: ((1 - shifted) / 2).exp(),
    "Matérn 5/2": lambda shifted: _matern(shifted, 5),
    "Matérn 3/2": lambda shifted: _matern(shifted, 3),
}


class Float64Module(nn.Module):
    """Moves between devices, but stays in float64: a kernel's large weights cancel in their sum."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def never_narrower(x: Tensor) -> Tensor:
            moved = fn(x)
            return moved if moved.dtype in (x.dtype, torch.float64) else x.to(moved.device)

        return super()._apply(never_narrower, recurse)


class Warp(Float64Module):
    """x ↦ (asinh(b (x − c)) + asinh(b c)) / b for each feature: straight for a small b, and else like a logarithm.

    Args:
        bends: b.
        shifts: c.
    """

    bends: Tensor
    shifts: Tensor

    def __init__(self, bends: Tensor, shifts: Tensor) -> None:
        super().__init__()
        self.register_buffer("bends", bends)
        self.register_buffer("shifts", shifts)

    def forward(self, x: Tensor) -> Tensor:
        return (_asinh((x - self.shifts) * self.bends) + _asinh(self.shifts * self.bends)) / self.bends


class KernelSum(Float64Module):
    """x ↦ Σᵢ weightsᵢ ρ(|(w(x) − w(centresᵢ)) metric|) + x · linear + bias.

    Entries of x beyond the metric's are ignored.

    Args:
        metric: A square matrix.
        centres: One row each.
        weights: One row for each centre.
        linear: One row for each feature.
        bias: One row, if any.
        profile: ρ, one of `PROFILES`.
        warp: w, if it is not the identity.
    """

    metric: Tensor
    slopes: Tensor
    levels: Tensor
    weights: Tensor
    linear: Tensor
    bias: Tensor | None
    warp: Warp | None

    def __init__(
        self,
        metric: Tensor,
        centres: Tensor,
        weights: Tensor,
        linear: Tensor,
        bias: Tensor | None = None,
        profile: str = "inverse multiquadric",
        warp: Warp | None = None,
    ) -> None:
        super().__init__()
        self.profile = profile
        self.register_module("warp", warp)
        self.register_buffer("metric", metric.double().contiguous())
        # 1 + |p − c|² = (1 + |c|²) − 2c·p + |p|², which is one matrix product for all centres c.
        points = self.points(centres)
        expanded = {"slopes": -2 * points.T, "levels": 1 + points.square().sum(dim=1)}
        for name, tensor in {**expanded, "weights": weights, "linear": linear}.items():
            self.register_buffer(name, tensor.double().contiguous())
        self.register_buffer("bias", bias)

    def points(self, x: Tensor) -> Tensor:
        """Float64 rows in the coordinates in which the kernel is radial."""
        return (x if self.warp is None else self.warp(x)) @ self.metric

    def kernel(self, x: Tensor) -> Tensor:
        """ρ between each float64 row and each centre."""
        points = self.points(x)
        shifted = torch.addmm(self.levels, points, self.slopes).add_(points.square().sum(dim=1, keepdim=True))
        return PROFILES[self.profile](shifted)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_exporting() and len(x) > BLOCK_ROWS:
            return torch.cat([self(block) for block in x.split(BLOCK_ROWS)])
        wide = x[:, : len(self.metric)].double()
        affine = wide @ self.linear if self.bias is None else torch.addmm(self.bias, wide, self.linear)
        return torch.addmm(affine, self.kernel(wide), self.weights).to(x.dtype)


class BilinearKernelSum(KernelSum):
    """A `KernelSum` whose kernel also has the term (x metric · centreᵢ metric) (guess(x) · stateᵢ).

    Where a PDE is linear in its solution, that solution is a bilinear function of itself and the coefficient,
    which takes fewer samples to learn than its power series. A plain sum supplies the guess at it.
    """

    guess_weights: Tensor
    guess_linear: Tensor
    states: Tensor

    def __init__(self, guess: KernelSum, centres: Tensor, states: Tensor, weights: Tensor, linear: Tensor) -> None:
        super().__init__(guess.metric, centres, weights, linear)
        self.register_buffer("guess_weights", guess.weights)
        self.register_buffer("guess_linear", guess.linear)
        self.register_buffer("states", (states.T / -2).contiguous())

    def kernel(self, x: Tensor) -> Tensor:
        plain = super().kernel(x)
        guess = torch.addmm(x @ self.guess_linear, plain, self.guess_weights)
        products = x @ self.metric @ self.slopes
        return plain.addcmul(products, self._improved(guess, x, plain, products) @ self.states)

    def _improved(self, guess: Tensor, x: Tensor, plain: Tensor, products: Tensor) -> Tensor:
        return guess


class IteratedKernelSum(BilinearKernelSum):
    """A `BilinearKernelSum` that first regresses the state itself, and takes the result as its next guess.

    That is a fixed-point iteration for the learnt equation s = a(x) + B(x) s, whose solution is a rational function
    of x. So it follows resonances, which a power series does not.
    """

    state_weights: Tensor
    state_linear: Tensor

    # A third round changed no error in its second digit.
    ROUNDS = 2

    def __init__(self, guess: KernelSum, centres: Tensor, states: Tensor, weights: Tensor, linear: Tensor) -> None:
        """The last columns of `weights` and `linear` regress the state, and the others the targets."""
        split = weights.shape[1] - states.shape[1]
        super().__init__(guess, centres, states, weights[:, :split], linear[:, :split])
        self.register_buffer("state_weights", weights[:, split:].contiguous())
        self.register_buffer("state_linear", linear[:, split:].contiguous())

    def _improved(self, guess: Tensor, x: Tensor, plain: Tensor, products: Tensor) -> Tensor:
        for _ in range(self.ROUNDS):
            guess = torch.addmm(x @ self.state_linear, plain.addcmul(products, guess @ self.states), self.state_weights)
        return guess


class Corrected(nn.Module):
    """x ↦ share · network(x) + correction(x)."""

    def __init__(self, network: nn.Module, share: float, correction: nn.Module) -> None:
        super().__init__()
        self.network, self.share, self.correction = network, share, correction

    def forward(self, x: Tensor) -> Tensor:
        return self.correction(x).add(self.network(x), alpha=self.share)


def _asinh(x: Tensor) -> Tensor:
    # ONNX Runtime has no asinh in float64.
    sign = torch.where(x < 0, -1.0, 1.0).to(x.dtype)
    return sign * (sign * x + (x * x + 1).sqrt()).log()
