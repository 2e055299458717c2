"""Gauss-Newton descents to the peaks of a posterior, from many starts at once."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from lightning_dlrom.uq.laplace import Laplace, jacobian
from lightning_dlrom.uq.likelihood import Residual, block_size, in_blocks, normal, objective

# Central differences with this step keep four figures of a float32 map.
DIFFERENCE_STEP = 1e-3
# A map that is the same this far from each of so many points is taken to be piecewise constant.
FLAT_STEP, FLAT_PROBES = 1e-5, 8
# The line search tries the whole step, then down to 1/4096 of it, and staying put.
STEP_LENGTHS = torch.tensor([1, 2**-1, 2**-2, 2**-3, 2**-4, 2**-6, 2**-8, 2**-12, 0], dtype=torch.float64)
MAX_ITERATIONS = 60
# A descent ends when a step gains less: first roughly, from every start, then finely, from each distinct end.
ROUGH_GAIN, FINE_GAIN = 1e-2, 1e-5
# Two ends are one peak if each is within so many standard deviations of the other.
SAME_PEAK = 1.0


@dataclass(frozen=True)
class Peak:
    """A local maximum of the posterior.

    Attributes:
        laplace: The Gaussian about it.
        cost: The negative log-posterior there.
        hits: How many descents ended there.
    """

    laplace: Laplace
    cost: float
    hits: int

    @property
    def log_mass(self) -> float:
        """The log of its share of the evidence, by the Laplace approximation."""
        return self.laplace.log_volume - self.cost


def centres(peaks: list[Peak]) -> Tensor:
    """Where the peaks are, one in each row."""
    return torch.stack([peak.laplace.mean for peak in peaks])


def distinct(peaks: list[Peak]) -> list[Peak]:
    """Each peak once, with the hits of all its copies, and the highest first."""
    left, kept = sorted(peaks, key=lambda peak: peak.cost), []
    while left:
        best = left[0].laplace
        near = (best.whiten(centres(left)).norm(dim=1) < SAME_PEAK).nonzero().flatten().tolist()
        # Both ways, because a narrow peak can lie within the reach of a wide one.
        same = {i for i in near if left[i].laplace.whiten(best.mean[None]).norm() < SAME_PEAK}
        kept.append(replace(left[0], hits=sum(left[i].hits for i in same)))
        left = [peak for i, peak in enumerate(left) if i not in same]
    return kept


@dataclass(frozen=True)
class Descent:
    """Minimises (|r(ξ)|² + |ξ|²) / 2.

    Attributes:
        residual: r.
        dimension: Of ξ.
        n_readings: The length of r.
        slopes: Where Jacobians come from; "none" for a piecewise constant map.
    """

    residual: Residual
    dimension: int
    n_readings: int
    slopes: Literal["autograd", "differences", "none"]

    @classmethod
    def of(cls, residual: Residual, dimension: int) -> "Descent":
        """Tries the map, to see which Jacobians it allows and which are cheaper."""
        points, nudges = normal(2 * FLAT_PROBES, dimension, torch.Generator().manual_seed(0)).chunk(2)
        values = in_blocks(residual, points)
        try:
            differentiable = residual(points.clone().requires_grad_()).requires_grad
        except RuntimeError:  # NumPy refuses a tensor that wants a gradient.
            differentiable = False
        by_autograd = cls(residual, dimension, values.shape[1], "autograd")
        by_differences = replace(by_autograd, slopes="differences")
        if differentiable:
            return min(by_autograd, by_differences, key=lambda descent: descent.jacobian_cost)
        changed = (values != in_blocks(residual, points + FLAT_STEP * nudges)).any(dim=1)
        # One probe may happen to cross a jump.
        return by_differences if changed.sum() > 1 else replace(by_autograd, slopes="none")

    @property
    def jacobian_cost(self) -> int:
        """Of one Jacobian, in evaluations of the map; a pass forward and back counts as two."""
        return 2 * (self.n_readings if self.slopes == "autograd" else self.dimension)

    def jacobians(self, xi: Tensor) -> Tensor:
        """∂r/∂ξ by row of ξ, reading and coordinate; zero where it is not finite."""
        if self.slopes == "none":
            return xi.new_zeros(len(xi), self.n_readings, self.dimension)
        method = self._by_autograd if self.slopes == "autograd" else self._by_differences
        blocks = xi.split(max(1, block_size(self.dimension) // self.jacobian_cost))
        return torch.cat([method(block) for block in blocks]).nan_to_num(0.0, 0.0, 0.0)

    def _by_autograd(self, xi: Tensor) -> Tensor:
        return jacobian(self.residual, xi, self.n_readings)

    def _by_differences(self, xi: Tensor) -> Tensor:
        steps = DIFFERENCE_STEP * torch.eye(self.dimension, dtype=xi.dtype)
        above, below = (in_blocks(self.residual, (xi[:, None] + step).flatten(0, 1)) for step in (steps, -steps))
        return (above - below).reshape(len(xi), self.dimension, self.n_readings).mT / (2 * DIFFERENCE_STEP)

    def step(self, xi: Tensor, anchor: Tensor) -> Tensor:
        """For each row, the x that minimises |r(ξ) + J(x − ξ)|² + |x − anchor|²."""
        slopes = self.jacobians(xi)
        wanted = slopes @ (xi - anchor)[..., None] - in_blocks(self.residual, xi)[..., None]
        identity = torch.eye(min(self.n_readings, self.dimension), dtype=xi.dtype)
        # Jᵀ(I + JJᵀ)⁻¹ = (I + JᵀJ)⁻¹Jᵀ, so the smaller system will do.
        if self.n_readings <= self.dimension:
            change = slopes.mT @ torch.linalg.solve_ex(identity + slopes @ slopes.mT, wanted).result
        else:
            change = torch.linalg.solve_ex(identity + slopes.mT @ slopes, slopes.mT @ wanted).result
        return anchor + change[..., 0].nan_to_num(0.0, 0.0, 0.0)

    def peaks(self, starts: Tensor) -> list[Peak]:
        """The distinct peaks that descents from these rows reach, the highest first."""
        return self.refined(self._descend(starts, [1] * len(starts), ROUGH_GAIN))

    def refined(self, peaks: list[Peak]) -> list[Peak]:
        """Where descents from these peaks end; they may be those of a slightly different residual."""
        return self._descend(centres(peaks), [peak.hits for peak in peaks], FINE_GAIN) if peaks else []

    def _descend(self, starts: Tensor, hits: list[int], least_gain: float) -> list[Peak]:
        xi, moving = starts.clone(), torch.arange(len(starts))
        for _ in range(MAX_ITERATIONS):
            here = xi[moving]
            direction = self.step(here, torch.zeros_like(here)) - here
            trials = here[:, None] + STEP_LENGTHS[:, None] * direction[:, None]
            costs = objective(self.residual, trials.flatten(0, 1)).reshape(len(here), -1)
            lowest, best = costs.min(dim=1)
            xi[moving] = trials[torch.arange(len(here)), best]
            moving = moving[costs[:, -1] - lowest > least_gain]
            if not len(moving):
                break
        ends = zip(xi, self.jacobians(xi), objective(self.residual, xi).tolist(), hits, strict=True)
        return distinct([Peak(Laplace.at(end, slopes), cost, n) for end, slopes, cost, n in ends if cost < torch.inf])
