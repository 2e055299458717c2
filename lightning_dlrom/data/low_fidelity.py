"""A second set of files, from a cheaper solver. Its rows become labels, once the true solves have corrected them."""

import time
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from lightning_dlrom.choices import Choice
from lightning_dlrom.data import lessons
from lightning_dlrom.data.groups import INDEPENDENT
from lightning_dlrom.data.lessons import Joined, Lesson, Unaided, best_teacher, labelled, most_labels
from lightning_dlrom.data.overlap import EQUAL, Overlap, dofs_of_cases
from lightning_dlrom.data.shapes import SHAPES_ARE_INPUTS
from lightning_dlrom.errors import InputError
from lightning_dlrom.snapshots import Side, Snapshots
from lightning_dlrom.spaces import POINTS, Array, Indices, Space
from lightning_dlrom.surrogate.names import are_names, order_of
from lightning_dlrom.teachers.base import Evidence, Labels
from lightning_dlrom.teachers.carrying import carrier_of_inputs
from lightning_dlrom.teachers.corrected import CheapSolver, Corrected
from lightning_dlrom.teachers.ridge import Ridge, at_most
from lightning_dlrom.teachers.selection import Judge, Kind, Trial

# The most rows from which a low-fidelity solution is predicted.
MOST_CENTRES = 2048


class _Lookup(CheapSolver):
    """The low-fidelity solution at any input: that of its own row if it has one, and else a kernel's prediction.

    Args:
        inputs: The low-fidelity inputs, with the rows that may be used as a training split.
        outputs: Their solutions.
        true_space: That of the true solves' inputs.
    """

    name = "the low-fidelity set"

    def __init__(self, inputs: Side, outputs: Side, true_space: Space) -> None:
        self._inputs, self._outputs, self.space = inputs, outputs, outputs.space
        self._carry, self._overlap = carrier_of_inputs(true_space, inputs.space), Overlap(inputs)

    @cached_property
    def _ridge(self) -> Ridge:
        rows = at_most(self._inputs.splits["train"], most_labels(MOST_CENTRES, self.space.size))
        mu, c = self._inputs.unskewed.warp(self._inputs.take(rows)), self._outputs.take(rows)
        return Ridge([(mu, self._inputs.space)], c, replace(self._outputs, splits={"train": rows}))

    def _predicted(self, inputs: Array) -> Array:
        return self._ridge(self._inputs.unskewed.warp(inputs))

    def __call__(self, inputs: Array) -> Labels:
        mu = self._carry(inputs)
        rows, distances = self._overlap.nearest_to(mu)
        rows, order = np.unique(rows, return_inverse=True)
        solutions = self._outputs.take(rows)[order]
        if (distances > EQUAL).any():
            # Beside a copy, the kernel gives only the small step from there.
            missed = solutions - self._predicted(self._inputs.take(rows))[order]
            solutions = self._predicted(mu) + (distances < self._overlap.limit)[:, None] * missed
        return Labels(solutions, seconds=0.0)


class LowFidelity:
    """The rows of a low-fidelity set that may teach beside some true solves.

    No row at a test or calibration input, or of such a case, is used at all. Those of the validation's cases and at
    the training inputs give no labels, but serve to fit and judge the correction. Nothing here depends on a clock, so
    every rank and every resumed run gets the same labels.

    Args:
        true: The true solves.
        low: The low-fidelity set. All its splits count alike.
    """

    def __init__(self, true: Snapshots, low: Snapshots) -> None:
        self._true, self._low, self._inputs = true, low, _inputs_of(low, true)
        try:
            self._to_true = carrier_of_inputs(self._inputs.space, true.inputs.space)
        except InputError as error:
            raise InputError(
                f"The low-fidelity inputs, of shape {self._inputs.space.shape}, cannot be carried to the true ones, "
                f"of shape {true.inputs.space.shape}. {error} If they lie on a mesh, give --data.low_fidelity_mesh."
            ) from error
        everything, splits = np.arange(len(true.inputs.rows)), true.inputs.splits
        mu = carrier_of_inputs(true.inputs.space, self._inputs.space)(true.inputs.take(everything))
        self._case_dofs = None if true.groups is None else dofs_of_cases(mu, true.groups)
        if self._case_dofs is not None and not self._case_dofs.any():
            raise InputError(
                "No value of the inputs is the same throughout each case, so the low-fidelity rows of the test's cases "
                "cannot be found and left out. Add an input that tells the cases apart, or pass --data.groups "
                f"{INDEPENDENT} if the rows are independent."
            )
        sound, by_case = np.concatenate(list(low.inputs.splits.values())), Overlap(self._inputs, self._case_dofs)
        self._usable = np.setdiff1d(sound, by_case.copies_of(mu[np.r_[splits["test"], splits["calibration"]]]))
        known = np.r_[by_case.copies_of(mu[splits["val"]]), Overlap(self._inputs).copies_of(mu[splits["train"]])]
        self._new = np.setdiff1d(self._usable, known)
        self._account = (
            f"of the low-fidelity rows, {low.origin.get('n_failed', 0)} failed, {len(sound) - len(self._usable)} are "
            f"of test or calibration cases and unused, {len(self._usable) - len(self._new)} are of other true solves, "
            f"and {len(self._new)} are new"
        )

    def taught(self, kind: Kind, n_labels: int, unaided: Unaided) -> tuple[Snapshots, dict[str, Any]]:
        """The true solves with the corrected rows if `best_teacher` takes them, and the lesson's figures."""
        true, began = self._true, time.perf_counter()
        rows = at_most(self._new, most_labels(n_labels, max(true.inputs.space.size, true.outputs.space.size)))
        outputs = _seen_like(self._low.outputs, true.outputs.space)

        def try_all(alone: float) -> list[Trial]:
            evidence = Evidence.of_values(true)
            judge = Judge(evidence, evidence.draws(evidence.rows("val")[:1]), alone, len(rows), np.inf)
            return [judge(self._teacher(outputs, true.outputs))]

        best, why = best_teacher(true, kind, unaided, try_all) if len(rows) else (None, None)
        chosen = time.perf_counter()
        spent, why = {"teacher": chosen - began}, f"{why or 'it gives no labels'}; {self._account}"
        if best is None:
            lesson = Lesson(Choice("none", why, lessons.OPTION), {"seconds": spent})
            return lesson.joined_to(true, self._inputs.take), lesson.figures

        teacher, mu = best.teacher, self._to_true(self._inputs.take(rows))
        assert isinstance(teacher, Corrected)
        points = self._points(rows, mu)

        def label(numbers: Indices) -> Array:
            labels = teacher.corrected(mu[numbers], outputs.take(rows[numbers]))
            if points is not None:
                labels[np.isnan(points[numbers, 0])] = np.nan
            return labels

        numbers, deviations = labelled(label, len(rows), true.outputs)
        spent["labels"] = time.perf_counter() - chosen
        choice = Choice(teacher.name, f"{len(numbers)} labels; {why}", lessons.OPTION)
        lesson = Lesson(choice, {"seconds": spent, "error": best.error}, numbers, deviations)
        taught = lesson.joined_to(true, mu.__getitem__, self._cases(rows[numbers]))
        if points is not None:
            shapes = replace(true.derived[POINTS], rows=Joined(true.derived[POINTS], points[numbers], 0.0))
            taught = replace(taught, derived={POINTS: shapes})
        return taught, lesson.figures

    def _teacher(self, low: Side, true: Side) -> Corrected:
        usable = replace(self._inputs, splits={"train": self._usable})
        return Corrected(_Lookup(usable, low, self._true.inputs.space), self._true.inputs, true)

    def _points(self, rows: Indices, inputs: Array) -> Array | None:
        """The true mesh's points for some rows, if the shape varies. They are corrected as solutions are."""
        if POINTS not in self._true.derived:
            return None
        if self._true.origin.get(SHAPES_ARE_INPUTS):
            return inputs
        low = self._low.derived.get(POINTS, self._low.outputs)
        return self._teacher(low, self._true.derived[POINTS]).corrected(inputs, low.take(rows))

    def _cases(self, rows: Indices) -> Indices | None:
        if self._case_dofs is None:
            return None
        return np.unique(self._inputs.take(rows)[:, self._case_dofs], axis=0, return_inverse=True)[1].ravel()


def _inputs_of(low: Snapshots, true: Snapshots) -> Side:
    """All low-fidelity inputs as a training split. Named columns are put in the true inputs' order."""
    everything = np.arange(len(low.inputs.rows))
    inputs = replace(low.inputs, splits={"train": everything})
    ours, theirs = (each.origin.get("input_columns") for each in (low, true))
    if ours and theirs and are_names(ours) and are_names(theirs):
        order = order_of(theirs, ours, "The low-fidelity inputs", "FILE:name,name picks columns.")
        return replace(inputs, rows=inputs.take(everything)[:, order], space=true.inputs.space)
    return _seen_like(inputs, true.inputs.space)


def _seen_like(low: Side, true: Space) -> Side:
    """Samples of the true ones' shape that bring no mesh of their own lie in the true ones' space."""
    return replace(low, space=true) if low.space.mesh is None and low.space.shape == true.shape else low
