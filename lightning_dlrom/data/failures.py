"""Naming the snapshots that look like failed solves, and going on without them."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lightning_dlrom.choices import Choice
from lightning_dlrom.data.readers.source import Samples, Selection, listed
from lightning_dlrom.data.screening import Fault
from lightning_dlrom.data.splits import with_enough_calibration
from lightning_dlrom.errors import InputError
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Array, Indices

LEFT_OUT = "snapshots left out"
_TANGLED = "the mesh is tangled"
_REMEDY = "Mend or remove those, or pass --data.skip_failed true to train without them."


@dataclass(frozen=True)
class Finite:
    """Which of a user's samples hold no NaN, no infinity and no tangled mesh.

    Nothing can be measured on the others, so they go first.

    Attributes:
        kept: Whether each sample is finite. Those of the user's test files come last.
        n_before_test: The number of samples before those.
        failed_inputs: The finite inputs whose outputs are not; None if there are none.
        tangled: The samples that are finite, but whose mesh is tangled.
    """

    kept: NDArray[np.bool_]
    n_before_test: int
    failed_inputs: Array | None = None
    tangled: Indices = field(default_factory=lambda: np.empty(0, int))

    @classmethod
    def of(cls, inputs: Samples, outputs: Samples, n_before_test: int, skip_failed: bool, tangled: Indices) -> Self:
        """Find them, given the `tangled` ones. Unless `skip_failed`, any other sample is refused by its number."""
        kept = np.ones(len(inputs), bool)
        if not skip_failed:
            for samples in (inputs, outputs):
                samples.check_finite(_REMEDY)
            if len(tangled):
                found = _named([(_TANGLED, tangled)], n_before_test)
                raise InputError(f"Some cells are turned inside out, or have no size: {found}. {_REMEDY}")
            return cls(kept, n_before_test)
        bad_inputs, bad_outputs = inputs.not_finite(), outputs.not_finite()
        kept[bad_inputs] = kept[bad_outputs] = False
        tangled = tangled[kept[tangled]]
        kept[tangled] = False
        if not kept[:n_before_test].any() or not (kept[n_before_test:].any() or n_before_test == len(kept)):
            raise InputError(
                f"Every {'test ' * int(kept[:n_before_test].any())}sample has NaN or infinity"
                f"{' or a tangled mesh' if len(tangled) else ''}, so --data.skip_failed would leave none. "
                "Mend them, or remove the values that no sample has."
            )
        failed = np.setdiff1d(np.union1d(bad_outputs, tangled), bad_inputs)
        return cls(kept, n_before_test, inputs[failed] if len(failed) else None, tangled)

    def among(self, samples: Samples) -> Samples:
        """The finite ones of some samples, which may end before the test files."""
        return samples if self.kept.all() else Selection(samples, np.flatnonzero(self.kept[: len(samples)]))

    def noted_in(self, snapshots: Snapshots) -> Snapshots:
        """The set of the finite samples, with a record of the others."""
        numbers = np.flatnonzero(~self.kept)
        if not len(numbers):
            return snapshots
        faults = [("there is NaN or infinity", np.setdiff1d(numbers, self.tangled)), (_TANGLED, self.tangled)]
        reason = _named(faults, self.n_before_test)
        return _with_record(snapshots, Choice(len(numbers), reason, "--data.skip_failed"), self.failed_inputs)


def describe(faults: list[Fault], snapshots: Snapshots, indices: Indices | None) -> str:
    """What is wrong with which samples, numbered as their user knows them.

    Args:
        faults: The faults.
        snapshots: Their set.
        indices: The index of each row, if it is not its position.
    """
    numbers = np.arange(len(snapshots.inputs.rows)) if indices is None else indices
    first_test = snapshots.origin.get("n_before_test", numbers.max() + 1)
    return _named([(fault.description, numbers[fault.rows]) for fault in faults], first_test)


def _named(faults: list[tuple[str, Indices]], first_test: int) -> str:
    """Each description with its samples, of which those from `first_test` on are in the user's test files."""
    phrases = []
    for description, numbers in faults:
        own, test = numbers[numbers < first_test], numbers[numbers >= first_test] - first_test
        if len(own):
            phrases.append(f"{description} in sample {listed(own)}")
        if len(test):
            phrases.append(f"{description} in sample {listed(test)} of the test files")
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
    inputs, outputs = (replace(side, splits=splits) for side in (snapshots.inputs, snapshots.outputs))
    choice = Choice(len(rows), reason, "--data.keep_outliers")
    return _with_record(replace(snapshots, inputs=inputs, outputs=outputs), choice, *failed)


def _with_record(snapshots: Snapshots, left_out: Choice, *failed_inputs: Array | None) -> Snapshots:
    """A set whose record of failed solves also holds some more: their count and reason, and their inputs."""
    n_failed = snapshots.origin.get("n_failed", 0) + left_out.value
    if earlier := snapshots.choices.get(LEFT_OUT):
        left_out = Choice(earlier.value + left_out.value, f"{earlier.reason}; {left_out.reason}", left_out.option)
    failed = [rows for rows in (*failed_inputs, snapshots.failed_inputs) if rows is not None]
    return replace(
        snapshots,
        origin={**snapshots.origin, "n_failed": n_failed},
        failed_inputs=np.concatenate(failed) if failed else None,
        choices={**snapshots.choices, LEFT_OUT: left_out},
    )
