"""Networks whose Lipschitz constant is at most δ for every value of their parameters."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

Activation = Literal["groupsort", "recu"]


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
    """`count` networks ℝᴺ → ℝᴺ of orthogonal matrices and 1-Lipschitz activations, scaled by δ.

    Each matrix is the Cayley transform of a skew-symmetric one, so no norm is ever estimated.

    Args:
        count: How many networks.
        size: N.
        width: Of the hidden layers; even, and at least N.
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
        matrices = count * (depth + 1)
        self.generators = nn.ParameterList(torch.randn(width, width) / width**0.5 for _ in range(matrices))
        self.biases = nn.Parameter(0.3 * torch.randn(matrices * width))

    def weights(self) -> list[list[tuple[Tensor, Tensor]]]:
        """The matrices and biases of each network."""
        generators = torch.stack(list(self.generators))
        skew, unit = generators - generators.mT, torch.eye(generators.shape[1]).to(generators)
        matrices = torch.linalg.solve(unit + skew, unit - skew)
        pairs = list(zip(matrices.unbind(), self.biases.view(len(matrices), -1).unbind(), strict=True))
        networks = [pairs[start : start + self.depth + 1] for start in range(0, len(pairs), self.depth + 1)]
        for layers in networks:
            layers[0] = layers[0][0][:, : self.size], layers[0][1]
            layers[-1] = layers[-1][0][: self.size], layers[-1][1][: self.size]
        return networks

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
