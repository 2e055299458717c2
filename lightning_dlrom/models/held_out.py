"""The snapshots on which candidates are compared, and when one has beaten another."""

import math

import numpy as np
import torch
from torch import nn

from lightning_dlrom.assessment.coordinates import cases_of
from lightning_dlrom.assessment.errors import on_arrays
from lightning_dlrom.assessment.scores import sizes
from lightning_dlrom.snapshots import Side, Snapshots
from lightning_dlrom.spaces import Array, Indices

# A fold holds out at most this share of the cases, so that what is fitted on the rest is like the final fit.
FOLD_SHARE = 1 / 8
# A dearer candidate replaces a plainer one only if it leaves at most this share of the error, which chance does not.
CLEAR_GAIN = 0.9


def folds(snapshots: Snapshots, cases_wanted: int, most: int) -> list[Indices]:
    """The rows that cross-validation holds out in turn: the validation split and, if that is small, others.

    Args:
        snapshots: The set. Its test and calibration splits are in no fold.
        cases_wanted: Folds are added until they hold so many cases between them.
        most: The most folds.

    Returns:
        Increasing rows for each fold. A call that wants fewer cases gives the first of the same folds.
    """
    splits, cases = snapshots.inputs.splits, cases_of(snapshots, "train")
    others = np.random.default_rng(0).permutation(np.unique(cases))
    held = len(np.unique(cases_of(snapshots, "val")))
    size = max(1, int(FOLD_SHARE * (len(others) + held)))
    more = min(most - 1, math.ceil((cases_wanted - held) / size), (len(others) - 1) // size)
    return [splits["val"], *(splits["train"][np.isin(cases, others[k * size : (k + 1) * size])] for k in range(more))]


def is_within_chance(gains: Array) -> bool:
    """Whether the mean of some gains is below its standard error (Breiman's rule), as with a lucky few samples."""
    return len(gains) > 1 and bool(gains.mean() < gains.std(ddof=1) / math.sqrt(len(gains)))


def network_errors(network: nn.Module, snapshots: Snapshots, outputs: Side) -> tuple[Array, Array]:
    """‖e‖ and ‖u‖ on a set's validation split, for a map of flat fields, in the frame of `outputs`."""
    with torch.no_grad(), np.errstate(all="ignore"):
        pairs = [(sizes(outputs, on_arrays(network)(mu) - u), sizes(outputs, u)) for mu, u in snapshots.blocks("val")]
    errors, norms = np.hstack(pairs)
    return errors, norms
