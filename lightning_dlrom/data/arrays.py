"""The DataModule of snapshots that a user already has."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.data import groups as grouping
from lightning_dlrom.data.description import describe, describe_stored
from lightning_dlrom.data.failures import Finite
from lightning_dlrom.data.generated import stored_snapshots
from lightning_dlrom.data.geometry import Geometry
from lightning_dlrom.data.idle import Steadied, idle_fields
from lightning_dlrom.data.keyed_spaces import end_to_end
from lightning_dlrom.data.lessons import Unaided
from lightning_dlrom.data.low_fidelity import LowFidelity
from lightning_dlrom.data.masks import Mask
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.data.pairing import POSITION
from lightning_dlrom.data.pairs import Pairs, read_pairs
from lightning_dlrom.data.readers import read as read_source
from lightning_dlrom.data.readers.earlier import read_as_before
from lightning_dlrom.data.readers.shapes import mesh_of_cells
from lightning_dlrom.data.readers.source import Samples, Source, end_axes, listed
from lightning_dlrom.data.sampling import flat, some_of
from lightning_dlrom.data.shapes import SHAPES_ARE_INPUTS, Shapes, shapes_as_inputs, tangled_among
from lightning_dlrom.data.sizes import Sizes
from lightning_dlrom.data.splits import Splits, split_cases, with_enough_calibration
from lightning_dlrom.data.store import Store
from lightning_dlrom.data.variables import find_fields, stated_fields
from lightning_dlrom.errors import InputError
from lightning_dlrom.snapshots import IN_MEMORY_BYTES, Rows, Side, Snapshots
from lightning_dlrom.spaces import POINTS, Indices, Space

# From this many cases on, training can spare a calibration split that alone gives a 95% bound, which 20 cases do.
CALIBRATE_FROM, CALIBRATION_CASES = 180, 20
# Validation takes this many cases, as long as that is from 5% to 10% of all.
VALIDATION_CASES = 25
# A case with this many times the usual rows, and more than the test's share of all, would swamp a held-out split.
OVERSIZED = 5
# The options that say how a set is read, which a low-fidelity set may have its own of.
READING_OPTIONS = (
    *("inputs", "outputs", "mesh", "inputs_axis", "outputs_axis", "input_fields", "output_fields", "pair_by"),
    *("spaces", "points", "cells", "fill_value", "check_order", "keep_outliers"),
)


class ArrayDataModule(SnapshotDataModule):
    """Snapshots from files or arrays, shuffled into splits case by case.

    Args:
        inputs: FILE[:KEY], a folder or pattern with a file for each case, or an array: one input for each sample.
            If the shape varies, it is the input by default.
        outputs: The same for the solutions.
        test_inputs: A test set of your own, in place of a share of the others.
        test_outputs: Its solutions.
        mesh: A mesh file that gives the outputs' inner product, and the inputs' if they lie on it too.
        mass: FILE[:KEY], or a matrix: the outputs' mass matrix, or its diagonal.
        snapshots: A set that `generate` made, in place of all of the above.
        inputs_axis: The axis of `inputs` that counts samples, where the shapes leave it open.
        outputs_axis: The same for `outputs`.
        spaces: From Python, the input and output `Space`, in place of `mesh` and `mass`.
        groups: FILE[:KEY], or an array, with a label for each sample: equal labels share a split. "none" if all
            samples are independent. By default duplicates, and the time steps or frequencies of a case, are found.
        input_fields: The variables in an input: "one", "axis=K", "interleaved=K", or lengths such as "p=81,u=162".
            By default they are found from the sizes of the values.
        output_fields: The same for an output.
        pair_by: "position" if row i of the inputs goes with sample i of the outputs, or the column that pairs them. By
            default a column such as `file` or `case` does, or the values in the files' names, or else position.
        fill_value: The number that marks points with no value in the outputs, such as 0; nan for none. By default it
            is found.
        check_order: Whether to refuse outputs whose order is plainly not that of `mesh`.
        points: If the shape varies, the mesh's points in each sample: an array, keys as in FILE:x,y, or mesh files.
            Outputs in mesh files bring their own.
        test_points: The same for your own test set.
        cells: FILE[:KEY], or an array, with the numbers of each cell's `points`, in place of `mesh`.
        low_fidelity_inputs: As `inputs`, for a second set from a cheaper solver, which may teach.
        low_fidelity_outputs: Its solutions, on any mesh or grid.
        low_fidelity_mesh: Its mesh file.
        low_fidelity_options: Other options above that it needs, such as {outputs_axis: 1}.
    """

    _was_read_otherwise = True

    def __init__(
        self,
        inputs: Any = None,
        outputs: Any = None,
        test_inputs: Any = None,
        test_outputs: Any = None,
        mesh: Path | None = None,
        mass: Any = None,
        snapshots: Path | None = None,
        inputs_axis: int | None = None,
        outputs_axis: int | None = None,
        spaces: Any = None,
        groups: Any = None,
        input_fields: str | None = None,
        output_fields: str | None = None,
        pair_by: str | None = None,
        fill_value: float | None = None,
        check_order: bool = True,
        points: Any = None,
        test_points: Any = None,
        cells: Any = None,
        low_fidelity_inputs: Any = None,
        low_fidelity_outputs: Any = None,
        low_fidelity_mesh: Path | None = None,
        low_fidelity_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.given, self.given_test = (inputs, outputs), (test_inputs, test_outputs)
        self.mesh, self.mass, self.snapshots, self.spaces = mesh, mass, snapshots, spaces
        self.axes, self.pair_by = (inputs_axis, outputs_axis), pair_by
        self.fill_value, self.check_order = fill_value, check_order
        self.points, self.cells = (points, test_points), cells
        self.groups, self.fields = groups, {"input": input_fields, "output": output_fields}
        low = {"inputs": low_fidelity_inputs, "outputs": low_fidelity_outputs, "mesh": low_fidelity_mesh}
        self.low_fidelity = {key: x for key, x in low.items() if x is not None} | (low_fidelity_options or {})
        self._check_low_fidelity()

    def _check_low_fidelity(self) -> None:
        if self.teacher in ("projection", "regression"):
            raise InputError(f"The teacher {self.teacher!r} needs a solver. For files it is auto, coarse or none.")
        needed = {"outputs"} if self.given[0] is None and self.snapshots is None else {"inputs", "outputs"}
        if (self.low_fidelity or self.teacher == "coarse") and not needed <= self.low_fidelity.keys():
            raise InputError("Give both --data.low_fidelity_inputs and --data.low_fidelity_outputs.")
        if unknown := sorted(self.low_fidelity.keys() - set(READING_OPTIONS)):
            raise InputError(f"low_fidelity_options may name {', '.join(READING_OPTIONS)}, but not {unknown[0]}.")

    def _taught(self, snapshots: Snapshots, unaided: Unaided) -> tuple[Snapshots, dict[str, Any]] | None:
        if not self.low_fidelity:
            return None
        shared = {key: getattr(self, key) for key in ("fill_value", "check_order", "keep_outliers")}
        second = ArrayDataModule(**shared | self.low_fidelity, groups=grouping.INDEPENDENT, skip_failed=True)
        try:
            low = second._screened(second._load())
        except InputError as error:
            raise InputError(
                f"In the low-fidelity set, whose options go in --data.low_fidelity_options: {error}"
            ) from error
        return LowFidelity(snapshots, low).taught(self.teacher, self.n_labels, unaided)

    def _load(self) -> Snapshots:
        given, given_test, points = ([x is not None for x in p] for p in (self.given, self.given_test, self.points))
        if self.snapshots is not None and not any(given + given_test + points):
            stored = stored_snapshots(Store(Path(self.snapshots)), self)
            return replace(stored, choices={**describe_stored(stored, self.snapshots), **stored.choices})
        if self.snapshots is not None or not given[1] or given_test not in (given, [False, False]):
            raise InputError(
                "Give both --data.inputs and --data.outputs (and both test files, or neither), or "
                "else --data.snapshots."
            )
        mesh = self.mesh if self.cells is None else mesh_of_cells(self.cells, self.points[0], self.mesh)
        geometry = Geometry(mesh, self.mass, self.check_order and not self._as_before)
        read, shapes = self._read(geometry)
        masks = self._masks(read.own)
        own, both = ([m.filled(s) for m, s in zip(masks, pair, strict=True)] for pair in (read.own, read.both))
        finite = Finite.of(both[0], both[1], len(own[0]), self.skip_failed, tangled_among(shapes))
        own, both = ([finite.among(samples) for samples in pair] for pair in (own, both))
        self._indices = np.flatnonzero(finite.kept)
        spaces = self.spaces or self._spaces(geometry, own, shapes)
        rows = [_rows(samples, space) for samples, space in zip(both, spaces, strict=True)]
        sources = [samples.parts[0][0] for samples in own]
        count, choices = len(own[0]), Choices()

        # The inputs' fields come first, since one of them may be the time that the cases are found by.
        input_rows, input_space = self._with_fields("input", rows[0], spaces[0], sources[0], np.arange(count), choices)
        input_rows, input_space = masks[0].applied(input_rows, input_space, choices)
        cases: Indices = np.arange(len(input_rows))
        if not self._as_checkpoint_2:
            found = grouping.group_rows(self.groups, input_rows, input_space, sources[0].columns, rows[1], finite)
            found.check_enough(count)
            cases, choices["groups"] = found.cases, found.choice
        splits = self._splits(cases[:count], own_test=len(cases) > count)
        if len(cases) > count:
            splits["test"] = _new_cases(cases, count, self._indices[count:] - finite.n_before_test, choices)
        output_rows, output_space = self._with_fields(
            "output", rows[1], spaces[1], sources[1], splits["train"], choices
        )
        output_rows, output_space = masks[1].applied(output_rows, output_space, choices)
        if not self.spaces:
            input_space, output_space = (
                replace(input_space, shape=self._shape_for_users(own[0])),
                replace(output_space, shape=self._shape_for_users(own[1])),
            )
        snapshots = Snapshots(
            Side(input_rows, input_space, splits),
            Side(output_rows, output_space, splits),
            n_parameters=input_space.size if input_space.element == "parameters" else None,
            origin={
                "backend": "files",
                "seed": self.seed,
                "n_before_test": finite.n_before_test,
                "input_columns": sources[0].columns,
                **({} if given[0] else {SHAPES_ARE_INPUTS: True}),
                "inputs_in_columns": own[0].parts[0][1] > end_axes(replace(sources[0], axis=None))[0],
            },
            groups=cases if cases.max() + 1 < len(cases) else None,
            own_test=len(cases) > count,
            choices={**describe(read, input_space, output_space, self._norm), **choices},
        )
        if shapes is not None:
            space = shapes.space(output_space)
            derived = {POINTS: Side(_rows(finite.among(shapes.samples), space), space, splits)}
            snapshots = replace(snapshots, derived=derived, choices={**snapshots.choices, "shapes": shapes.choice})
        return finite.noted_in(snapshots)

    def _read(self, geometry: Geometry) -> tuple[Pairs, Shapes | None]:
        """The inputs and outputs, and the shape of each sample if that varies."""
        pair_by, reader = (POSITION, read_as_before) if self._as_before else (self.pair_by, read_source)
        given, given_test, shapes = self.given, self.given_test, None
        if given[0] is None:
            given, given_test, shapes = shapes_as_inputs(given[1], given_test[1], self.points, geometry.mesh)
            pair_by = POSITION
        read = read_pairs(given, given_test, self.axes, geometry.sizes, pair_by, self.skip_failed, reader)
        if self.given[0] is None:
            read = replace(read, pairings=[replace(p, reason="each shape goes with its output") for p in read.pairings])
        elif not self._as_before:
            shapes = Shapes.of([samples.parts[0][0] for samples in read.unpaired], self.points, geometry.mesh)
        return read, shapes and shapes.paired_as(read)

    def _spaces(self, geometry: Geometry, own: list[Samples], shapes: Shapes | None) -> list[Space]:
        """The spaces of the inputs and of the outputs."""
        if shapes is not None and self.given[0] is None:
            outputs = self._space(geometry, own[1], True)
            return [shapes.space(outputs), outputs]
        return [self._space(geometry, own[0], False), self._space(geometry, own[1], True)]

    @property
    def _norm(self) -> str | None:
        """What the user gave for the norm, as a phrase."""
        if self.spaces:
            return "the space that you gave"
        if self.mass is not None:
            return f"the matrix {self.mass if isinstance(self.mass, str | Path) else 'that you gave'}"
        if self.cells is not None:
            return "the mass matrix of the cells that you gave"
        return None if self.mesh is None else f"the mass matrix of {self.mesh}"

    def _shape_for_users(self, samples: Samples) -> tuple[int, ...]:
        """The shape that the user gave, without the axes of length 1 before the samples' own, as in (1, N, W)."""
        axis = samples.parts[0][1]
        is_passed_over = axis < len(samples.shape) and set(samples.shape[:axis]) == {1} and not self._as_before
        return samples.shape[axis:] if is_passed_over else samples.shape

    def _masks(self, own: list[Samples]) -> list[Mask]:
        """The points that hold no value, in the inputs and in the outputs."""
        fill = np.nan if self._as_before else self.fill_value
        none_anywhere = fill is not None and np.isnan(fill)
        return [Mask.of(own[0], False, fill if none_anywhere else None), Mask.of(own[1], True, fill)]

    def _space(self, geometry: Geometry, samples: Samples, is_output: bool) -> Space:
        """The space that the files, the mesh and the shape of a sample give."""
        if samples.parts[0][0].variables:
            return end_to_end(samples, partial(self._space, geometry, is_output=is_output))
        shape = samples.shape if self._as_checkpoint_2 else geometry.unfolded(samples, not self._as_before)
        return geometry.space(samples, shape, is_output)

    def _with_fields(
        self, role: str, rows: Rows, space: Space, source: Source, measured: Indices, choices: Choices
    ) -> tuple[Rows, Space]:
        """The "input" or "output" rows, and their space with a field for each variable that `measured` rows show."""
        statement, option = self.fields[role], f"--data.{role}_fields"
        is_settled = space.element == "parameters" or (role == "input" and self.given[0] is None)
        if self._as_checkpoint_2 or self.spaces or (is_settled and statement is None):
            return rows, space
        sample = flat(rows, some_of(measured, space.size))
        sizes = Sizes.of(sample)
        if statement is None and source.variables:
            reason = "by your keys"
        elif statement is None:
            space, reason = find_fields(space, sizes, source.columns, is_output=role == "output")
        else:
            space, reason = stated_fields(space, statement, option), "as you stated"
        if idle := idle_fields(space, sizes, sample):
            steadied = Steadied(rows, list(idle.values()))
            rows = steadied[np.arange(len(rows))] if isinstance(rows, np.ndarray) else steadied
            reason += f"; {', '.join(idle)} held constant, being round-off"
        choices[f"{role} fields"] = Choice(len(space.fields), reason, option)
        return rows, space

    def _splits(self, cases: Indices, own_test: bool) -> Splits:
        """Whole cases, shuffled into splits."""
        test = 0.0 if own_test else self.test_fraction
        rows_of = np.bincount(cases)
        oversized = rows_of > max(OVERSIZED * np.median(rows_of), self.test_fraction * len(cases))
        shuffled, count = np.flatnonzero(~oversized[cases]), int((~oversized).sum())

        val, calibration = self.val_fraction, self.calibration_fraction
        if val is None:
            val = float(np.clip(VALIDATION_CASES / count, 0.05, 0.1))
            # Beside a large test, validation keeps its proportion to training.
            val *= 1.5 * (1 - test) if test > 0.5 else 1.0
        if calibration is None:
            spare = count * (1 - test) >= CALIBRATE_FROM
            calibration = max(0.05 * (1 - test), CALIBRATION_CASES / count) if spare else 0.0
        numbers = np.unique(cases[shuffled], return_inverse=True)[1]
        places = split_cases(numbers, (test, val, calibration), self.seed)
        splits: Splits = {name: shuffled[at] for name, at in places.items()}
        # A law may well draw one input many times, and each draw is then a sample of its own.
        if self._promises_bound(count + int(rows_of[oversized].sum())):
            splits = with_enough_calibration(splits, cases, own_test)
        return {**splits, "train": np.union1d(splits["train"], np.flatnonzero(oversized[cases]))}


def _new_cases(cases: Indices, count: int, numbers: Indices, choices: Choices) -> Indices:
    """The rows of the user's own test, which follow the first `count`, without those whose case is among these.

    Messages call the test's rows by their `numbers`.
    """
    test = np.arange(count, len(cases))
    shared = np.isin(cases[test], cases[:count])
    if shared.all():
        raise InputError(
            f"Every test sample is of a case that the training files hold too ({choices['groups'].reason}), so its "
            f"error says nothing of new inputs. Give other cases, or pass {grouping.OPTION} {grouping.INDEPENDENT} if "
            "you mean to test on these."
        )
    if shared.any():
        reason = f"the training files hold the cases of test sample {listed(numbers[shared])} too"
        choices["test samples left out"] = Choice(int(shared.sum()), reason, grouping.OPTION)
    return test[~shared]


def _rows(samples: Samples, space: Space) -> Rows:
    if space.size != np.prod(samples.shape):
        raise InputError(f"Samples of {samples.name} have shape {samples.shape}, but their space has {space.shape}.")
    return samples[np.arange(len(samples))] if 8 * len(samples) * space.size <= IN_MEMORY_BYTES else samples
