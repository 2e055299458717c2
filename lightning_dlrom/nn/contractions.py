"""Networks whose Lipschitz constant is at most δ for every value of their parameters."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

Activation = Literal["groupsort", "recu"]

SLACK = 0.1
START = 0.5


def group_sort(x: Tensor) -> Tensor:
    """Sorts each entry of the first half against its partner in the second. Its Jacobian is a permutation."""
    a, b = x.chunk(2, dim=-1)
    swap = functional.relu(a - b)
    return torch.cat([a - swap, b + swap], dim=-1)


def recu_spline(x: Tensor) -> Tensor:
    """(ρ(x + 1) − 2ρ(x) + ρ(x − 1)) / 6 with the ReCU ρ(t) = max(0, t)³: three ReCU units with tied weights.

    Its slope stays within [0, 1], so unlike one unit it is certified on balls of every radius.

    >>> recu_spline(torch.tensor([-2.0, 0.0, 3.0])).mul(6).tolist()
    [0.0, 1.0, 18.0]
    """
    # The same function, written so that large arguments do not cancel.
    return functional.relu(x) + functional.relu(1 - x.abs()) ** 3 / 6


class Contractions(nn.Module):
    """`count` networks ℝᴺ → ℝᴺ of contractive matrices and 1-Lipschitz activations, scaled by δ.

    Each matrix is W = A R⁻¹ with RᵀR = AᵀA + εI for a free A. So WᵀW ≤ I, and no norm is ever estimated.

    Args:
        count: How many networks.
        size: N.
        width: Of the hidden layers; even.
        depth: Hidden layers.
        delta: δ.
        scale: The size of typical inputs, at which the activations bend.
        activation: GroupSort, or `recu_spline`.
    """

    def __init__(
        self, count: int, size: int, width: int, depth: int, delta: float, scale: float, activation: Activation
    ) -> None:
        super().__init__()
        self.count, self.size, self.depth = count, size, depth
        self.delta, self.scale, self.activation = delta, scale, activation
        shapes = [(width, size), *[(width, width)] * (depth - 1), (width, size)]
        self.generators = nn.ModuleList(
            nn.ParameterList(spread * torch.randn(shape) / width**0.5 for _ in range(count))
            for shape, spread in zip(shapes, [*[START] * depth, 0.0], strict=True)
        )
        self.biases = nn.Parameter(0.3 * torch.randn(count * (depth * width + size)))
        self.sizes, self.is_fixed = [*[width] * depth, size], False

    def _matrices(self) -> list[Tensor]:
        """By depth, the matrices of all networks."""
        stacks = [torch.stack(list(generators)) for generators in self.generators]  # type: ignore[call-overload]
        if self.is_fixed:
            return stacks
        roots = [torch.linalg.cholesky(SLACK * torch.eye(a.shape[2]).to(a) + a.mT @ a, upper=True) for a in stacks]
        return [torch.linalg.solve_triangular(r, a, upper=True, left=False) for r, a in zip(roots, stacks, strict=True)]

    def fix(self) -> None:
        """Keep the matrices in place of what generates them. Queries get faster, and training must end."""
        self.generators = nn.ModuleList(nn.ParameterList(stack.detach().unbind()) for stack in self._matrices())
        self.is_fixed = True

    def weights(self) -> list[list[tuple[Tensor, Tensor]]]:
        """The matrices and biases of each network."""
        *hidden, last = self._matrices()
        biases = self.biases.view(self.count, -1).split(self.sizes, dim=1)
        by_depth = [zip(m.unbind(), b.unbind(), strict=True) for m, b in zip([*hidden, last.mT], biases, strict=True)]
        return [list(layers) for layers in zip(*by_depth, strict=True)]

    def forward(self, x: Tensor, layers: list[tuple[Tensor, Tensor]]) -> Tensor:
        """One network, given its `weights`."""
        activate = group_sort if self.activation == "groupsort" else recu_spline
        x = x / self.scale
        for matrix, bias in layers[:-1]:
            x = activate(functional.linear(x, matrix, bias))
        return self.delta * self.scale * functional.linear(x, *layers[-1])

    def jacobian(self, x: Tensor, layers: list[tuple[Tensor, Tensor]]) -> Tensor:
        """The N × N Jacobian of one network at each row."""
        return torch.func.vmap(torch.func.jacrev(lambda row: self(row, layers)))(x)
