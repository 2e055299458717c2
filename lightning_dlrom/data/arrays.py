"""The DataModule of snapshots that a user already has."""

from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.data.generated import stored_snapshots
from lightning_dlrom.data.layout import Geometry, matching_axis, sample_axes
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.data.readers import Source, read
from lightning_dlrom.data.readers.source import Samples
from lightning_dlrom.data.store import Store
from lightning_dlrom.errors import InputError
from lightning_dlrom.snapshots import IN_MEMORY_BYTES, Rows, Side, Snapshots, Split, split_by_index
from lightning_dlrom.spaces import Indices, Space

# A 95% conformal bound needs 19 snapshots. Below this many in all, training needs them more.
CALIBRATE_FROM = 200


class ArrayDataModule(SnapshotDataModule):
    """Snapshots from files or arrays, shuffled into splits.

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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.given, self.given_test = (inputs, outputs), (test_inputs, test_outputs)
        self.mesh, self.mass, self.snapshots, self.spaces = mesh, mass, snapshots, spaces
        self.axes = inputs_axis, outputs_axis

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
        for samples in both:
            samples.check_finite()
        spaces = self.spaces or [
            geometry.space(samples, is_output) for samples, is_output in zip(own, (False, True), strict=True)
        ]
        splits = self._splits(len(own[0]), len(both[0]))
        inputs, outputs = (
            Side(_rows(samples, space), space, splits) for samples, space in zip(both, spaces, strict=True)
        )
        n_parameters = inputs.space.size if inputs.space.element == "parameters" else None
        return Snapshots(inputs, outputs, n_parameters, {"backend": "files", "seed": self.seed})

    def _splits(self, count: int, with_test: int) -> dict[Split, Indices]:
        val = float(np.clip(25 / count, 0.05, 0.1)) if self.val_fraction is None else self.val_fraction
        test = 0.0 if with_test > count else self.test_fraction
        if self.val_fraction is None and test > 0.5:
            val *= 1.5 * (1 - test)
        calibration = self.calibration_fraction
        if calibration is None:
            calibration = max(0.05 * (1 - test), 20 / count) if count * (1 - test) >= 0.9 * CALIBRATE_FROM else 0.0
        order = np.random.default_rng(self.seed).permutation(count)
        splits: dict[Split, Indices] = {
            name: np.sort(order[at]) for name, at in split_by_index(np.arange(count), test, val, calibration).items()
        }
        if with_test > count:
            splits["test"] = np.arange(count, with_test)
        return splits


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
