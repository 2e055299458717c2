"""States between the saved times of a trajectory, by a spline through the saved states."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dlrom.errors import InputError

# A time may lie outside the range by this share of its size, as rounding to float32 can make it; but by no more than
# this share of the range.
ROUNDING, MOST_OUTSIDE = 2e-7, 1e-5
# The spline's degree in a surrogate that has not chosen one.
USUAL_DEGREE = 3


def cardinal_spline(times: Any, degree: int) -> Any:
    """The not-a-knot spline t ↦ w(t) for which Σₖ wₖ(t) uₖ interpolates any states uₖ at the times."""
    from scipy.interpolate import make_interp_spline

    return make_interp_spline(times, np.eye(len(times)), degree)


def states_of(fields: list[Any]) -> Any:
    """The dofs of each state, a row for each time, from the fields' dofs by time, component and node."""
    states = np.hstack([dofs.reshape(len(dofs), -1) for dofs in fields])
    return states[:, np.argsort(states[0])]


class Interpolation:
    """Maps flat trajectories and any times in their range to the states at those times.

    Args:
        space: Of the trajectories, as `Space.state` gives it.
        degree: Of the spline, which is odd. Its error falls as the spacing to the power degree + 1.

    Attributes:
        shape: That of one state: the trajectory's without its axis of time, or flat if it has no such axis.
    """

    def __init__(self, space: dict[str, Any], degree: int | None) -> None:
        if space["times"] is None or len(space["times"]) < 2:
            raise InputError(
                "This surrogate gives one state, not a trajectory, so it takes no time. Call it as rom(mu)."
            )
        self.times = times = np.asarray(space["times"], np.float64)
        if not (np.diff(times) > 0).all():
            raise InputError(f"The saved times must increase for states between them to be defined, but are {times}.")
        degree = degree or (USUAL_DEGREE if len(times) > USUAL_DEGREE else 1)
        spline = cardinal_spline(times, degree)
        # From tᵢ to the next time, w(t) = Σⱼ taylor[j, i] (t − tᵢ)ʲ.
        factorials = np.cumprod([1, *range(1, degree + 1)])
        self.taylor = np.array([spline(times[:-1], order) / factorials[order] for order in range(degree + 1)])
        self.states = states_of([field["dofs"] for field in space["fields"].values()])
        self.shape = _state_shape(tuple(space["shape"]), self.states)
        self.masked = np.flatnonzero(np.isin(self.states, space.get("masked", [])).any(axis=0))

    def __call__(self, rows: Any, t: Any) -> Any:
        """States by row, time and dof, for flat times. Both are arrays, or both are float64 times and rows in torch."""
        weights = self.weights(t)
        states = (weights.to(rows) if isinstance(t, Tensor) else weights.astype(rows.dtype)) @ rows[:, self.states]
        states[..., self.masked] = np.nan
        return states

    def is_outside(self, t: Any) -> Any:
        """Whether each time lies outside the range by more than rounding, or is NaN."""
        first, last = self.times[[0, -1]].tolist()
        slack = min(ROUNDING * max(abs(first), abs(last)), MOST_OUTSIDE * (last - first))
        return ~((first - slack <= t) & (t <= last + slack))

    def weights(self, t: Any) -> Any:
        """The weight of each saved state, with a row for each of some flat times, as an array or a tensor like them."""
        # Under `vmap`, only the tensor beneath has values to check.
        plain = torch.func.debug_unwrap(t) if isinstance(t, Tensor) else t
        if len(outside := plain[self.is_outside(plain)]):
            raise InputError(
                f"The time {outside[0].item():.9g} is outside the range of this surrogate, from {self.times[0]:.9g} to "
                f"{self.times[-1]:.9g}. Fit it on trajectories that cover that time."
            )
        times: Any = self.times
        taylor: Any = self.taylor
        if isinstance(t, Tensor):
            times, taylor = (torch.tensor(x, device=t.device) for x in (times, taylor))
        interval = (times[1:-1] <= t[:, None]).sum(1)
        weights, passed = taylor[-1][interval], (t - times[interval])[:, None]
        for order in reversed(range(len(taylor) - 1)):  # Horner's rule
            weights = weights * passed + taylor[order][interval]
        return weights


def _state_shape(shape: tuple[int, ...], states: Any) -> tuple[int, ...]:
    dofs = np.arange(states.size).reshape(shape)
    for axis, length in enumerate(shape):
        if np.array_equal(np.moveaxis(dofs, axis, 0).reshape(length, -1), states):
            return shape[:axis] + shape[axis + 1 :]
    return (states.shape[1],)
