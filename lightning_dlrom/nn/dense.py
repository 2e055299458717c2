"""Small dense networks, and the autoencoder that starts as POD."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


class SkipMLP(nn.Module):
    """x ↦ Ax + b + MLP(x). It starts as the zero map; `start_as` sets A and b.

    Each hidden layer is SiLU times an affine function of x. Smooth solution maps are rich in products of
    their inputs, which such gates form directly.
    """

    def __init__(self, inputs: int, outputs: int, widths: list[int]) -> None:
        super().__init__()
        self.widths = widths
        self.hidden = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise([inputs, *widths]))
        self.gates = nn.Linear(inputs, sum(widths))
        nn.init.ones_(self.gates.bias)
        self.skip = nn.Linear(inputs, outputs)
        self.head = nn.Parameter(torch.zeros(outputs, widths[-1]))
        self.start_as(torch.zeros(outputs, inputs), torch.zeros(outputs))

    @torch.no_grad()
    def start_as(self, matrix: Tensor, bias: Tensor) -> None:
        """Set A and b."""
        self.skip.weight.copy_(matrix)
        self.skip.bias.copy_(bias)

    def forward(self, x: Tensor) -> Tensor:
        # The layers' weights are used directly: for one sample, calling a module costs more than its product.
        skip, hidden, state = self.skip, self.hidden, x
        gates = functional.linear(x, self.gates.weight, self.gates.bias).split(self.widths, dim=1)
        for layer, gate in zip(hidden, gates, strict=True):
            state = functional.silu(functional.linear(state, layer.weight, layer.bias)) * gate  # type: ignore[arg-type]
        return functional.linear(x, skip.weight, skip.bias) + functional.linear(state, self.head)


class Leading(nn.Module):
    """The first `count` entries of each sample, with zeros where it has fewer."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        return x[:, : self.count] if x.shape[1] >= self.count else functional.pad(x, (0, self.count - x.shape[1]))


class Trailing(nn.Module):
    """The entries of each sample from `start` on."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self.start = start

    def forward(self, x: Tensor) -> Tensor:
        return x[:, self.start :]


class Closure(nn.Module):
    """Keeps the leading coefficients that it is given, and predicts the others from them."""

    def __init__(self, inputs: int, outputs: int, width: int) -> None:
        super().__init__()
        self.rest = SkipMLP(inputs, outputs - inputs, [width])

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.rest(x)], dim=1)


class SoftClamp(nn.Module):
    """x ↦ ρ(top − ρ(top − x)), with ρ the leaky ReLU of slope 0.1."""

    def __init__(self, top: float) -> None:
        super().__init__()
        self.top = top

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(self.top - functional.leaky_relu(self.top - x, 0.1), 0.1)


class Chart(nn.Module):
    """An invertible change of basis coefficients y to well-scaled coordinates.

    With `gain` these are (log y₁, y₂/y₁, y₃/y₁, …): an amplitude and a shape. Either way they are
    then centred and scaled, and dropping all but the first n is a projection on n modes.

    Args:
        samples: Training coefficients, from which centre and scale are taken.
        gain: Whether to split off an amplitude. It needs y₁ > 0.
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, samples: Tensor, gain: bool) -> None:
        super().__init__()
        self.gain = gain
        self.floor = 1e-3 * float(samples[:, 0].min()) if gain else 0.0
        raw = self._split(samples)
        self.register_buffer("centre", raw.mean(dim=0))
        self.register_buffer("scale", half_whitening(raw.std(dim=0, correction=0)))

    def _split(self, y: Tensor) -> Tensor:
        if not self.gain:
            return y
        amplitude = y[:, :1].clamp_min(self.floor)
        return torch.cat([amplitude.log(), y[:, 1:] / amplitude], dim=1)

    def forward(self, y: Tensor) -> Tensor:
        return (self._split(y) - self.centre) / self.scale


class InverseChart(nn.Module):
    """The inverse of a `Chart`."""

    centre: Tensor
    scale: Tensor

    def __init__(self, chart: Chart) -> None:
        super().__init__()
        self.gain = chart.gain
        self.register_buffer("centre", chart.centre.clone())
        self.register_buffer("scale", chart.scale.clone())

    def forward(self, coordinates: Tensor) -> Tensor:
        raw = torch.addcmul(self.centre, coordinates, self.scale)
        if not self.gain:
            return raw
        return raw[:, :1].exp() * functional.pad(raw[:, 1:], (1, 0), value=1.0)


def half_whitening(deviations: Tensor) -> Tensor:
    """Divisors √(σᵢ σ_max): small modes become visible to a network, yet stay smaller."""
    largest = deviations.max()
    return (deviations.clamp_min(1e-8 * largest) * largest).sqrt() if largest > 0 else torch.ones_like(deviations)
