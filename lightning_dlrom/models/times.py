"""Chooses the spline by which a surrogate answers between its saved times."""

from typing import Any

import numpy as np

from lightning_dlrom.assessment.coordinates import some_rows
from lightning_dlrom.assessment.scores import sizes
from lightning_dlrom.models.held_out import CLEAR_GAIN
from lightning_dlrom.snapshots import Side
from lightning_dlrom.surrogate.times import cardinal_spline, states_of

# High degrees suit waves. They overshoot beside a jump, or where the spacing of the times changes quickly.
DEGREES = (1, 3, 5, 7)
# The most training trajectories that are read, and the most times that are left out of them.
TRAJECTORIES, LEFT_OUT = 16, 64


def between_times(outputs: Side) -> dict[str, Any] | None:
    """The "degree" of the spline that best restores a saved state from the others, and its "left_out_error".

    That error is relative to the size of the states. Leaving one out doubles a gap, so for smooth trajectories
    it is well above the spline's error between saved times.

    Returns:
        None unless the outputs are trajectories of at least three increasing times.
    """
    times, train = outputs.space.times, outputs.splits["train"]
    if times is None or len(times) < 3 or not (np.diff(times) > 0).all():
        return None
    rows = outputs.take(train[some_rows(len(train), TRAJECTORIES)])
    states = states_of([field.dofs for field in outputs.space.fields.values()])
    inner = 1 + some_rows(len(times) - 2, LEFT_OUT)

    def size(values: Any) -> float:
        """The mean norm of trajectories that have these values at the inner times, and are zero at the others."""
        whole = np.zeros_like(rows)
        whole[:, states[inner]] = values
        return float(sizes(outputs, whole).mean())

    def error(degree: int) -> float:
        weights = [np.insert(cardinal_spline(np.delete(times, k), degree)(times[k]), k, -1.0) for k in inner]
        return size(np.array(weights) @ rows[:, states]) / (size(rows[:, states[inner]]) or 1.0)

    errors = {degree: error(degree) for degree in DEGREES if degree < len(times) - 1}
    degree = min(degree for degree in errors if CLEAR_GAIN * errors[degree] <= min(errors.values()))
    return {"degree": degree, "left_out_error": errors[degree]}
