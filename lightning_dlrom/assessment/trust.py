"""Turns a trained network into a surrogate: fits its input guard and calibrates its error bound."""

from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_dlrom.assessment.errors import on_arrays
from lightning_dlrom.nn.bases import Analysis, reading
from lightning_dlrom.nn.guard import Guard
from lightning_dlrom.snapshots import Side, Snapshots
from lightning_dlrom.surrogate import Surrogate

MODES = 24
PROJECTIONS = 8


def fit_guard(raw: Side) -> Guard:
    """A guard that passes every training and validation input, with a margin."""
    inputs = raw.unskewed
    frame, size, count = inputs.frame, inputs.space.size, len(inputs.splits["train"])
    if inputs.space.element == "parameters":
        matrix, modes = np.eye(size), size
    else:
        # Few modes for few snapshots, or new inputs would stand out from those that the modes were fitted to.
        spectrum = inputs.spectrum(64, scaled=True).truncated(MODES)
        spectrum = spectrum.truncated(min(spectrum.rank_for(1e-4), count // 8 + 1))
        weighted = frame.gram @ spectrum.modes
        # Random projections measure the energy outside the modes without rebuilding the input.
        rest = np.random.default_rng(0).standard_normal((size, PROJECTIONS)) * np.sqrt(frame.gram.diagonal())[:, None]
        rest -= weighted @ (spectrum.modes.T @ rest)
        matrix = np.hstack([weighted / np.sqrt(spectrum.values), rest / np.sqrt(PROJECTIONS)])
        modes = spectrum.rank
    guard = Guard(
        reading(Analysis(matrix, frame.offset, frame.unit), inputs.logged, size), modes, matrix.shape[1] - modes
    )
    scores = on_arrays(guard.scores)
    seen = np.concatenate([scores(block) for split in ("train", "val") for block in raw.blocks(split)])
    margin = 1 + 1.5 / np.log(len(seen) + 1)
    limits = seen.max(axis=0)
    # One limit for all coefficients, so that their chances of a false alarm do not add up. A constant gets none.
    limits[:modes] = np.where(limits[:modes] > 1e-8, limits[:modes].max(initial=0.0), 0.0)
    guard.limits = torch.tensor(margin**2 * limits + 1e-8, dtype=torch.float32)
    return guard


def calibrated(network: nn.Module, snapshots: Snapshots, kind: type[Surrogate] = Surrogate, **info: Any) -> Surrogate:
    """The surrogate of a network on the CPU, with conformal scores from the calibration split alone."""
    outputs = snapshots.outputs
    typical = np.sqrt(np.mean(outputs.mean**2 + outputs.frame.unit**2))
    calibration: dict[str, Any] = {"floor": 0.05 * float(typical)}
    spaces = [snapshots.inputs.space.state(), outputs.space.state()]
    info = {**info, "spaces": spaces, "origin": snapshots.origin, "calibration": calibration}
    surrogate = kind(network, fit_guard(snapshots.inputs), info)
    scores = [np.empty(0)]
    for mu, u in snapshots.blocks("calibration"):
        value = on_arrays(network)(mu)
        scores.append(outputs.space.norm(u - value) / surrogate.error_scale(torch.from_numpy(value)).numpy())
    calibration["scores"] = np.sort(np.concatenate(scores))
    return surrogate
