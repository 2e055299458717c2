"""The DataModule of snapshots that a user already has."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.data import groups as grouping
from lightning_dlrom.data.failures import Finite
from lightning_dlrom.data.generated import stored_snapshots
from lightning_dlrom.data.geometry import Geometry
from lightning_dlrom.data.idle import Steadied, idle_fields
from lightning_dlrom.data.layout import matching_axis, sample_axes
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.data.readers import Source, read
from lightning_dlrom.data.readers.source import Samples, listed
from lightning_dlrom.data.sampling import flat, some_of
from lightning_dlrom.data.sizes import Sizes
from lightning_dlrom.data.splits import Splits, split_cases, with_enough_calibration
from lightning_dlrom.data.store import Store
from lightning_dlrom.data.variables import find_fields, stated_fields
from lightning_dlrom.errors import InputError
from lightning_dlrom.snapshots import IN_MEMORY_BYTES, Rows, Side, Snapshots
from lightning_dlrom.spaces import Indices, Space

# From this many cases on, training can spare a calibration split that alone gives a 95% bound, which 20 cases do.
CALIBRATE_FROM, CALIBRATION_CASES = 180, 20
# Validation takes this many cases, as long as that is from 5% to 10% of all.
VALIDATION_CASES = 25
# A case with this many times the usual rows, and more than the test's share of all, would swamp a held-out split.
OVERSIZED = 5


class ArrayDataModule(SnapshotDataModule):
    """Snapshots from files or arrays, shuffled into splits case by case.

    Args:
        inputs: FILE[:KEY], or an array, with one input for each sample.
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
    """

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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.given, self.given_test = (inputs, outputs), (test_inputs, test_outputs)
        self.mesh, self.mass, self.snapshots, self.spaces = mesh, mass, snapshots, spaces
        self.axes = inputs_axis, outputs_axis
        self.groups, self.fields = groups, {"input": input_fields, "output": output_fields}

    def _load(self) -> Snapshots:
        given, given_test = ([x is not None for x in pair] for pair in (self.given, self.given_test))
        if self.snapshots is not None and not any(given + given_test):
            return stored_snapshots(Store(Path(self.snapshots)), self)
        if self.snapshots is not None or not all(given) or any(given_test) != all(given_test):
            raise InputError(
                "Give both --data.inputs and --data.outputs (and both test files, or neither), or "
                "else --data.snapshots."
            )
        geometry = Geometry(self.mesh, self.mass)
        own, both = self._read(geometry)
        finite = Finite.of(both[0], both[1], len(own[0]), self.skip_failed)
        own, both = ([finite.among(samples) for samples in pair] for pair in (own, both))
        self._indices = np.flatnonzero(finite.kept)
        shapes = [samples.shape if self._as_checkpoint_2 else geometry.unfolded(samples) for samples in own]
        spaces = self.spaces or list(map(geometry.space, own, shapes, (False, True)))
        rows = [_rows(samples, space) for samples, space in zip(both, spaces, strict=True)]
        names = [samples.parts[0][0].columns for samples in own]
        count, choices = len(own[0]), Choices()

        # The inputs' fields come first, since one of them may be the time that the cases are found by.
        input_rows, input_space = self._with_fields("input", rows[0], spaces[0], names[0], np.arange(count), choices)
        cases: Indices = np.arange(len(input_rows))
        if not self._as_checkpoint_2:
            found = grouping.group_rows(self.groups, input_rows, input_space, names[0], rows[1], finite)
            found.check_enough(count)
            cases, choices["groups"] = found.cases, found.choice
        splits = self._splits(cases[:count], own_test=len(cases) > count)
        if len(cases) > count:
            splits["test"] = _new_cases(cases, count, self._indices[count:] - finite.n_before_test, choices)
        output_rows, output_space = self._with_fields("output", rows[1], spaces[1], names[1], splits["train"], choices)
        if not self.spaces:
            # Users see samples in the shape that they gave.
            input_space, output_space = (
                replace(input_space, shape=own[0].shape),
                replace(output_space, shape=own[1].shape),
            )
        snapshots = Snapshots(
            Side(input_rows, input_space, splits),
            Side(output_rows, output_space, splits),
            n_parameters=input_space.size if input_space.element == "parameters" else None,
            origin={"backend": "files", "seed": self.seed, "n_before_test": finite.n_before_test},
            groups=cases if cases.max() + 1 < len(cases) else None,
            own_test=len(cases) > count,
            choices=choices,
        )
        return finite.noted_in(snapshots)

    def _read(self, geometry: Geometry) -> tuple[list[Samples], list[Samples]]:
        """The inputs and outputs: first without the user's own test, and then with it at their end."""
        sources = [read(x, role) for x, role in zip(self.given, ("the inputs", "the outputs"), strict=True)]
        tests = [
            read(x, f"the test {role}")
            for x, role in zip(self.given_test, ("inputs", "outputs"), strict=True)
            if x is not None
        ]
        chosen = [_implied_axis(*pair) for pair in zip(sources, tests, strict=False)] or [None, None]
        chosen = [implied if axis is None else axis for axis, implied in zip(self.axes, chosen, strict=True)]
        axes = sample_axes(sources[0], sources[1], (chosen[0], chosen[1]), geometry.sizes)

        own = [Samples([(source, axis)]) for source, axis in zip(sources, axes, strict=True)]
        both = [
            Samples([*s.parts, (t, matching_axis(t, s.shape, s.parts[0][1]))]) for s, t in zip(own, tests, strict=False)
        ] or own
        if len(both[0]) != len(both[1]):
            raise InputError(
                f"The counts of samples differ: {tests[0].name} has {len(both[0]) - len(own[0])} and "
                f"{tests[1].name} has "
                f"{len(both[1]) - len(own[1])}. Give one output for each input."
            )
        return own, both

    def _with_fields(
        self, role: str, rows: Rows, space: Space, names: list[str] | None, measured: Indices, choices: Choices
    ) -> tuple[Rows, Space]:
        """The "input" or "output" rows, and their space with a field for each variable that `measured` rows show."""
        statement, option = self.fields[role], f"--data.{role}_fields"
        if self._as_checkpoint_2 or self.spaces or (space.element == "parameters" and statement is None):
            return rows, space
        sample = flat(rows, some_of(measured, space.size))
        sizes = Sizes.of(sample)
        if statement is None:
            space, reason = find_fields(space, sizes, names, is_output=role == "output")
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


def _implied_axis(source: Source, test: Source) -> int | None:
    """The sample axis, if it is the only one along which the test array differs."""
    if source.axis is not None or len(source.shape) != len(test.shape):
        return None
    differing = [axis for axis, (a, b) in enumerate(zip(source.shape, test.shape, strict=True)) if a != b]
    return differing[0] if len(differing) == 1 and differing[0] in (0, len(source.shape) - 1) else None


def _rows(samples: Samples, space: Space) -> Rows:
    if space.size != np.prod(samples.shape):
        raise InputError(f"Samples of {samples.name} have shape {samples.shape}, but their space has {space.shape}.")
    return samples[np.arange(len(samples))] if 8 * len(samples) * space.size <= IN_MEMORY_BYTES else samples
