"""Turns a trained network into a surrogate: fits its flags and its error scale, and calibrates its bounds."""

import math
from typing import Any

import numpy as np
from torch import nn

from lightning_dlrom.assessment.coordinates import cases_of, fit_coordinates
from lightning_dlrom.assessment.error_scale import errors_of, fit_error_scale
from lightning_dlrom.assessment.flags import fit_guard
from lightning_dlrom.snapshots import Snapshots, Split
from lightning_dlrom.surrogate import Surrogate
from lightning_dlrom.surrogate.bounds import DEFAULT_LEVEL, Calibration, cases_needed


def calibrated(
    network: nn.Module,
    snapshots: Snapshots,
    kind: type[Surrogate] = Surrogate,
    validated: nn.Module | None = None,
    **info: Any,
) -> Surrogate:
    """The surrogate of a network, with flags and bounds.

    Flags and the error scale see only training and validation snapshots. Nothing is chosen on the calibration and
    test splits, so both give scores; but a test set that the user gave apart may follow another law, and gives none.

    Args:
        network: Maps flat inputs to flat outputs, on the CPU.
        snapshots: What it was trained on.
        kind: The class of the result.
        validated: If the network has learnt from the validation split too, the same from before that.
        **info: Plain values for the surrogate's `info`.

    Returns:
        A surrogate that is ready to query and to save.
    """
    coordinates = fit_coordinates(snapshots)
    scale = fit_error_scale(network if validated is None else validated, snapshots, coordinates)
    splits: list[Split] = ["calibration"] if snapshots.own_test else ["calibration", "test"]
    blocks = (block for split in splits for block in errors_of(network, snapshots, split))
    with np.errstate(invalid="ignore", over="ignore"):
        scores = [errors / scale(mu, value).numpy() for mu, value, errors in blocks]
    calibration = Calibration.of(np.vstack(scores), cases_of(snapshots, *splits)) if scores else Calibration.empty()
    info = {
        **info,
        "spaces": [snapshots.inputs.space.state(), snapshots.outputs.space.state()],
        "origin": snapshots.origin,
        "calibration": calibration._asdict(),
    }
    return kind(network, fit_guard(snapshots, coordinates), info, scale)


def bound_figures(surrogate: Surrogate) -> dict[str, Any]:
    """Plain figures on a surrogate's bounds, for `metrics.json`.

    Returns:
        `n_cases` that calibrated them; the `highest_level` at which they are finite; `level`, which is that or 95% if
        lower; and at that level the `median_bound_over_error` on those cases, for the whole output and `by_field`. A
        ratio that is not finite is None.
    """
    calibration, names = surrogate.calibration, list(surrogate.output_space.fields)
    level = min(DEFAULT_LEVEL, calibration.highest_level)
    # bound / error = quantile / score, and the scores' own weights add up to K / (K + 1).
    middle = calibration.n_cases / (calibration.n_cases + 1) / 2
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = (calibration.quantiles(level) / calibration.quantiles(middle)).tolist()
    ratios = [ratio if math.isfinite(ratio) else None for ratio in ratios]
    return {
        "n_cases": calibration.n_cases,
        "highest_level": calibration.highest_level,
        "level": level,
        "median_bound_over_error": ratios[0],
        "by_field": dict(zip(names, ratios[1:] or ratios * len(names), strict=True)),
    }


def bound_sentence(surrogate: Surrogate) -> str:
    """What a fit says of its bounds: the level that they support, and how tight they are."""
    figures = bound_figures(surrogate)
    count, level, ratio = figures["n_cases"], figures["level"], figures["median_bound_over_error"]
    if not count:
        return "No snapshot was held out to calibrate an error bound, so it is infinite."
    source = f"{count} held-out case{'s' if count > 1 else ''}"
    if level < DEFAULT_LEVEL:
        return (
            f"With {source}, error bounds are finite up to the {level:.0%} level: use predict(mu, level={level}). "
            f"The default of {DEFAULT_LEVEL:.0%} needs {cases_needed(DEFAULT_LEVEL)}."
        )
    tightness = "" if ratio is None else f"; the median bound is {ratio:.1f} times the error"
    return f"Error bounds at {level:.0%} are calibrated on {source}{tightness}."
