"""What a problem of the suite is, and how its samples are made and kept."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from skfem import Mesh

from lightning_dlrom import ArrayDataModule
from lightning_dlrom.spaces import Array

TEST_SAMPLES = 200
# Samples solved at once: enough to hide Python's overhead, and few enough to stay in the processor's cache.
BATCH = 50
# A stored sample is of today's solver if the two agree to this share of the largest value.
SAME_SOLVER = 1e-8


def data_folder() -> Path:
    """Where samples and meshes are kept: `DLROM_SUITE_DATA`, or else runs/benchmarks/data."""
    folder = Path(os.environ.get("DLROM_SUITE_DATA", "runs/benchmarks/data"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@dataclass(frozen=True)
class Problem:
    """A law of inputs and a solver. Sample i is drawn with seed i, and the first 200 are the test set.

    Attributes:
        name: What the command line and the tables call it.
        traits: What kind of problem it is, in a few words.
        draw: Makes one input from a random generator.
        solve: Maps a batch of inputs to outputs, both with samples along the first axis.
        coarse: The same on a mesh half as fine, with the outputs interpolated back.
        mesh: Makes the mesh on whose vertices the outputs lie, if they are not on a grid.
        dimensions: The last so many axes of an output are space. Any before them are fields or times.
        periodic: Whether the domain is periodic and the solver commutes with its shifts. Only peers are told.
        noise: The deviation of the noise on training outputs, as a share of each one's root mean square.
        counts: The numbers of snapshots at which it is run.
    """

    name: str
    traits: str
    draw: Callable[[np.random.Generator], Array]
    solve: Callable[[Array], Array]
    coarse: Callable[[Array], Array] | None = None
    mesh: Callable[[], Mesh] | None = None
    dimensions: int = 1
    periodic: bool = False
    noise: float = 0.0
    counts: tuple[int, ...] = (100, 1000)

    def samples(self, count: int) -> tuple[Array, Array]:
        """The first `count` inputs and their clean outputs, solved once and then read from the data folder."""
        path = data_folder() / f"{self.name}.npz"
        if path.exists():
            with np.load(path) as stored:
                inputs, outputs = stored["inputs"], stored["outputs"]
            if len(inputs) >= count and self._is_current(inputs[:1], outputs[:1]):
                return inputs[:count], outputs[:count]
        inputs = self._inputs(max(count, TEST_SAMPLES + max(self.counts)))
        outputs = np.concatenate([self.solve(inputs[i : i + BATCH]) for i in range(0, len(inputs), BATCH)])
        np.savez(path, inputs=inputs, outputs=outputs)
        return inputs[:count], outputs[:count]

    def datamodule(self, count: int) -> ArrayDataModule:
        """`count` snapshots and 200 clean test samples, with no option but the mesh."""
        inputs, outputs = self.samples(TEST_SAMPLES + count)
        test, given = slice(TEST_SAMPLES), slice(TEST_SAMPLES, None)
        return ArrayDataModule(
            inputs[given], self._noisy(outputs[given]), inputs[test], outputs[test], mesh=self._mesh_file()
        )

    def _inputs(self, count: int) -> Array:
        return np.array([self.draw(np.random.default_rng(seed)) for seed in range(count)])

    def _is_current(self, inputs: Array, outputs: Array) -> bool:
        """Whether the first stored samples are what the law and the solver give today."""
        drawn = self._inputs(len(inputs))
        return all(
            old.shape == new.shape and abs(old - new).max() <= SAME_SOLVER * abs(new).max()
            for old, new in ((inputs, drawn), (outputs, self.solve(drawn)))
        )

    def _noisy(self, outputs: Array) -> Array:
        if not self.noise:
            return outputs
        sizes = np.sqrt(np.mean(outputs**2, axis=tuple(range(1, outputs.ndim)), keepdims=True))
        # A pair as the seed keeps the noise independent of every input.
        return outputs + self.noise * sizes * np.random.default_rng([0, 1]).standard_normal(outputs.shape)

    def _mesh_file(self) -> Path | None:
        if self.mesh is None:
            return None
        path = data_folder() / f"{self.name}.vtu"
        if not path.exists():
            self.mesh().save(path)
        return path
