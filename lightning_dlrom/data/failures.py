"""Naming the snapshots that look like failed solves, and going on without them."""

from dataclasses import replace

import numpy as np

from lightning_dlrom.choices import Choice
from lightning_dlrom.data.readers.source import listed
from lightning_dlrom.data.screening import Fault
from lightning_dlrom.data.splits import with_enough_calibration
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Indices


def describe(faults: list[Fault], snapshots: Snapshots, indices: Indices | None) -> str:
    """What is wrong with which samples, numbered as their user knows them.

    Args:
        faults: The faults.
        snapshots: Their set.
        indices: The index of each row, if it is not its position.
    """
    # The rows of a user's test files follow all the others.
    first_test = snapshots.origin.get("n_before_test", len(snapshots.inputs.rows))
    phrases = []
    for fault in faults:
        own, test = fault.rows[fault.rows < first_test], fault.rows[fault.rows >= first_test] - first_test
        if len(own):
            phrases.append(f"{fault.description} in sample {listed(own if indices is None else indices[own])}")
        if len(test):
            phrases.append(f"{fault.description} in sample {listed(test)} of the test files")
    return f"{'; '.join(phrases)} (counting from 0)"


def without(snapshots: Snapshots, faults: list[Fault], reason: str, keep_bound: bool) -> Snapshots:
    """A set whose splits leave out the faulty snapshots.

    Args:
        snapshots: The set.
        faults: Its faults.
        reason: What the record of choices says of them.
        keep_bound: Whether to replace held-out cases that the 95% bound needs.
    """
    rows = np.concatenate([fault.rows for fault in faults])
    splits = {name: np.setdiff1d(part, rows) for name, part in snapshots.inputs.splits.items()}
    if keep_bound:
        splits = with_enough_calibration(splits, snapshots.groups, snapshots.own_test)
    failed = [snapshots.inputs.take(fault.rows) for fault in faults if fault.in_outputs]
    failed += [] if snapshots.failed_inputs is None else [snapshots.failed_inputs]
    return replace(
        snapshots,
        inputs=replace(snapshots.inputs, splits=splits),
        outputs=replace(snapshots.outputs, splits=splits),
        origin={**snapshots.origin, "n_failed": snapshots.origin.get("n_failed", 0) + len(rows)},
        failed_inputs=np.concatenate(failed) if failed else None,
        choices={**snapshots.choices, "snapshots left out": Choice(len(rows), reason, "--data.keep_outliers")},
    )
