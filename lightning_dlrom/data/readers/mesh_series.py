"""The arrays that a key names, picked from each step of a mesh file."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from lightning_dlrom.data.readers.mesh_variables import PREFIXES, Variable
from lightning_dlrom.data.readers.source import choose_key
from lightning_dlrom.data.readers.stacks import ShapeStack
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array
from lightning_dlrom.spaces.formats.steps import Step, Stored

# Legacy FEniCS numbers the functions that nobody named, so that each solve's has another name.
_UNNAMED = re.compile(r"f_\d+(-\d+)?")


class Series:
    """Turns steps into flat rows.

    Args:
        path: The file, for messages.
        key: Names with commas between them; None for the only array.
        variables: What the arrays must match, in order. If there are none, the first arrays set them.

    Attributes:
        variables: Those variables by their place in a row, once the rows have been read.
        notes: What was decided or left out, likewise.
        shapes: The points of each row, likewise.
    """

    def __init__(self, path: Path, key: str | None, variables: list[Variable]) -> None:
        self.path, self.key, self.variables = path, key, dict(enumerate(variables))
        self.notes: set[str] = set()
        self.shapes = ShapeStack()
        self._expected = len(variables)
        self._keys: list[str] = []
        self._present: set[str] = set()

    def rows(self, steps: Iterable[Step]) -> Iterator[Array]:
        """For each time, the values of all variables end to end. Each variable may come in steps of its own."""
        waiting: list[deque[tuple[float | None, Array, Array | None]]] = []
        times_seen: set[float | None] = set()
        times_read: set[float | None] = set()
        for step in (step for step in steps if step.arrays):
            self._present |= {array.name for array in step.arrays}
            self._choose_keys(step, is_new_time=step.time not in times_seen)
            times_seen.add(step.time)
            waiting = waiting or [deque() for _ in self._keys]
            for place, key in enumerate(self._keys):
                if (stored := self._pick(step, key)) is not None:
                    if place not in self.variables:
                        self.variables[place] = Variable.first_seen(stored, step)
                    values = self.variables[place].read(stored, step)
                    waiting[place].append((step.time, values, self.variables[place].moved_points))
            if all(waiting):
                times, parts, points = zip(*(queue.popleft() for queue in waiting), strict=True)
                if len(set(times)) > 1:
                    raise self._at_other_times()
                times_read.add(times[0])
                meshes = [self.variables[place].mesh for place in range(len(points))]
                finest = np.argmax([len(mesh.points) for mesh in meshes])
                self.shapes.append(points[finest], meshes[finest].points)
                yield np.concatenate(parts)
        if not times_read:
            raise self._missing([key for key, queue in zip(self._keys, waiting, strict=True) if not queue])
        if any(waiting):
            raise self._at_other_times()
        if left_out := times_seen - times_read - {None}:
            self.notes.add(f"left out {len(left_out)} of {len(times_seen - {None})} times, which lack {self.key}")
        if any(variable.was_renumbered for variable in self.variables.values()):
            self.notes.add("renumbered the snapshots that hold the same mesh in another order")

    def _choose_keys(self, step: Step, is_new_time: bool) -> None:
        if self.key is None:
            self._choose_only_array(step, is_new_time)
        elif not self._keys:
            keys = [self.key] if self.key in self._present else [key.strip() for key in self.key.split(",")]
            self._keys = list(dict.fromkeys(key.lstrip("/") for key in keys))
        if self._expected and len(self._keys) != self._expected:
            names = ",".join(variable.name for variable in self.variables.values())
            raise InputError(
                f"{self.path} must give the same arrays as the other snapshots. Name them as FILE:{names}."
            )

    def _choose_only_array(self, step: Step, is_new_time: bool) -> None:
        names = {array.name for array in step.arrays if not array.is_marker}
        if not self._keys:
            names = names or self._present
        earlier = set(self._keys or [variable.name for variable in self.variables.values()][:1])
        is_renamed = is_new_time and len(names) == 1 and all(map(_UNNAMED.fullmatch, names | earlier))
        if is_renamed or len(names | earlier) == 1:
            self._keys = list(names or earlier)
        elif self._keys or len(names) > 1:
            choose_key(self.path, None, self._present)
        else:
            raise InputError(
                f"{self.path} holds {names.pop()}, where other snapshots hold {earlier.pop()}. Name one as FILE:KEY."
            )

    def _pick(self, step: Step, key: str) -> Stored | None:
        """The array of a name. Where a solver's cell values were also interpolated to the points, it is the former."""
        found = [array for array in step.arrays if key in (array.name, PREFIXES[array.in_cells] + array.name)]
        if len(found) > 1:
            self.notes.add(f"took {key} in the cells, not points/{key}")
        return max(found, key=lambda array: array.in_cells, default=None)

    def _missing(self, keys: list[str]) -> InputError:
        if not self._present:
            return InputError(f"{self.path} holds a mesh, but no values on it. Give it as --data.mesh.")
        present = ", ".join(sorted(self._present))
        return InputError(f"{self.path} has no key {keys[0]!r}. Name one as FILE:KEY; the keys are: {present}.")

    def _at_other_times(self) -> InputError:
        return InputError(f"{self.path} holds {' and '.join(self._keys)} at different times. Write them together.")
