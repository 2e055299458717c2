"""A generated set on disk: a folder with `set.h5`, a file for each finished chunk of solves, and small records.

Files are written once, whole, and never changed, so readers need no lock and a kill loses no chunk.
"""

import hashlib
import io
import json
import time
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_dlrom.errors import InputError, StorageError
from lightning_dlrom.fields import draw
from lightning_dlrom.problems.failures import Failure
from lightning_dlrom.snapshots import IN_MEMORY_BYTES
from lightning_dlrom.spaces import Array, Indices, Space
from lightning_dlrom.storage import Format
from lightning_dlrom.storage.hdf5 import read_tree, write_tree

if TYPE_CHECKING:
    from lightning_dlrom.nn.samplers import Sampler

SET = Format("snapshot set", 2)
CHUNK = Format("snapshot chunk", 2)
FAILURES = Format("record of failed solves", 1)
NOTE = Format("snapshot note", 1)

_DAMAGED_SET = "Move its folder away, and the set will be solved again."
_DAMAGED_CHUNK = "Delete that one file, and its samples will be solved again."
_GAP = Failure("unknown", "it failed or was interrupted, and the release that made the set did not record which")


def write_chunk(
    folder: Path, indices: Indices, inputs: Array, outputs: Array, seconds: float = 0.0, usual: float = 0.0
) -> None:
    """Store finished solves, with the seconds of the slowest, and those of a usual one without its tangents."""
    extremes = np.column_stack([inputs.max(axis=1), -inputs.min(axis=1), np.abs(outputs).max(axis=1)])
    tree: dict[str, Any] = {"indices": indices, "inputs": inputs, "outputs": outputs, "extremes": extremes}
    tree |= {"seconds": seconds, "usual": usual}
    write_tree(folder / f"samples-{indices[0]:08d}-{len(indices)}.h5", CHUNK, tree)


def write_failures(folder: Path, failures: dict[int, Failure], inputs: Array, claim: str) -> None:
    """Store failed solves with their inputs, one row each, and the id of the claim under which they were tried."""
    record = {"indices": list(failures), "failures": [asdict(failure) for failure in failures.values()], "claim": claim}
    path = folder / f"failures-{_name_for(record)}.h5"
    if not path.exists():
        write_tree(path, FAILURES, {**record, "inputs": inputs, "time": time.time()})


def write_note(folder: Path, note: dict[str, Any]) -> None:
    """Store plain values that were learnt about a set after it was started, unless they are there already."""
    path = folder / f"note-{_name_for(note)}.h5"
    if not path.exists():
        write_tree(path, NOTE, note)


def _name_for(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


class Store:
    """The set in a folder, as it was when this was made.

    Attributes:
        about: The problem's name, backend, seed, law signature and number of parameters. From format version 2 on,
            also the set's "id" and the "claim" that says which solver it was made with.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.parent if folder.name == "set.h5" else folder
        if not (self.folder / "set.h5").exists():
            raise StorageError(f"{folder} is not a snapshot set. Give the folder that `generate` printed.")
        self.about: dict[str, Any] = self._read("about")
        # Chunks are listed first: what is recorded about a chunk is written before it.
        self._files = sorted(self.folder.glob("samples-*.h5"))
        self._failure_files = sorted(self.folder.glob("failures-*.h5"))
        self._note_files = sorted(self.folder.glob("note-*.h5"))

    @cached_property
    def _table(self) -> "_Table":
        return _Table(self._files)

    @property
    def indices(self) -> Indices:
        """The stored samples, in increasing order."""
        return self._table.indices

    @property
    def seconds(self) -> float:
        """How long the slowest stored solve took; 0 if that is not known."""
        return self._table.seconds

    @property
    def usual_seconds(self) -> float:
        """How long a stored solve usually took; 0 if that is not known."""
        return self._table.usual_seconds

    @property
    def id(self) -> str:
        """What tells this set from all others. One of format version 1 has only its folder's name for that."""
        return str(self.about.get("id", self.folder.resolve().name))

    @cached_property
    def notes(self) -> list[dict[str, Any]]:
        """All that `write_note` has stored."""
        return [read_tree(path, NOTE, _DAMAGED_SET) for path in self._note_files]

    @cached_property
    def _failed(self) -> dict[int, tuple[Failure, str, Array]]:
        """The latest failure of each sample that is not stored, with its claim and its input."""
        records = [read_tree(path, FAILURES, _DAMAGED_CHUNK) for path in self._failure_files]
        latest = {
            index: (Failure(**failure), record["claim"], mu)
            for record in sorted(records, key=lambda record: record["time"])
            for index, failure, mu in zip(record["indices"], record["failures"], record["inputs"], strict=True)
        }
        return {int(index): latest[index] for index in np.setdiff1d(list(latest), self.indices)}

    def failures(self, count: int | None = None) -> dict[int, Failure]:
        """Why each sample has failed, in increasing order, among the first `count` or all.

        Format version 1 recorded no failures, so every gap in such a set counts as one.
        """
        found = {index: failure for index, (failure, _, _) in self._failed.items()}
        if "id" not in self.about:
            gaps = np.setdiff1d(np.arange(self.indices.max(initial=0)), self.indices)
            found = {**dict.fromkeys(gaps.tolist(), _GAP), **found}
        return {index: found[index] for index in sorted(found) if count is None or index < count}

    def failures_under(self, claim: str) -> dict[int, Failure]:
        """The failures that were last tried under that claim, and so by the same solver."""
        return {index: failure for index, (failure, tried_under, _) in self._failed.items() if tried_under == claim}

    def failed_inputs(self, indices: list[int]) -> Array | None:
        """The inputs of failed samples; None if there are none, or if they were not stored and cannot be drawn."""
        if not indices:
            return None
        if all(index in self._failed for index in indices):
            return np.stack([self._failed[index][2] for index in indices])
        sampler = self.sampler_if_known()
        return None if sampler is None else draw(sampler, self.about["seed"], indices)

    @classmethod
    def create(cls, folder: Path, about: dict[str, Any], spaces: list[Space], sampler: "Sampler") -> "Store":
        """Start an empty set."""
        import torch

        from lightning_dlrom.storage.frozen import freeze

        image = io.BytesIO()
        torch.save(freeze(sampler), image)
        frozen = np.frombuffer(image.getbuffer(), np.uint8)
        write_tree(folder / "set.h5", SET, {"about": about, "spaces": [s.state() for s in spaces], "sampler": frozen})
        return cls(folder)

    def _read(self, key: str) -> Any:
        return read_tree(self.folder / "set.h5", SET, _DAMAGED_SET, (key,))[key]

    @cached_property
    def spaces(self) -> list[Space]:
        """The input and output spaces."""
        return [Space.from_state(state) for state in self._read("spaces")]

    def sampler(self, classes: Any = ()) -> Any:
        """The sampler that drew the stored inputs, so that an extension draws from the very same map."""
        import torch

        from lightning_dlrom.storage.frozen import thaw

        return thaw(torch.load(io.BytesIO(self._read("sampler")), weights_only=True), classes)

    def sampler_if_known(self) -> Any:
        """As `sampler`, but None if it holds layers of the user's own, which no file can rebuild."""
        try:
            return self.sampler()
        except InputError:
            return None

    def witnesses(self) -> Indices:
        """The first sample and the most extreme ones, which an edit to a solver is likeliest to change."""
        if not len(self.indices):
            return self.indices
        return np.unique(self.indices[[0, *self._table.extremes.argmax(axis=0)]])

    def read(self, key: str, indices: Indices) -> Array:
        """The "inputs" or "outputs" of stored samples."""
        places = np.searchsorted(self.indices, indices)
        files, rows = self._table.file[places], self._table.row[places]
        result = np.empty((len(indices), self.spaces[key == "outputs"].size))
        for file in np.unique(files):
            wanted = np.flatnonzero(files == file)
            result[wanted] = read_tree(self._files[file], CHUNK, _DAMAGED_CHUNK, (key,))[key][rows[wanted]]
        return result

    def rows(self, key: str, indices: Indices) -> "Array | StoredRows":
        """As `read`, but left on disk if large."""
        small = 8 * len(indices) * self.spaces[key == "outputs"].size <= IN_MEMORY_BYTES
        return self.read(key, indices) if small else StoredRows(self, key, indices)


class _Table:
    """For each stored sample: its index, its file, its row in that file, and its extreme values."""

    def __init__(self, files: list[Path]) -> None:
        heads = [read_tree(path, CHUNK, _DAMAGED_CHUNK, ("indices", "extremes", "seconds", "usual")) for path in files]
        counts = [len(head["indices"]) for head in heads]
        stored = np.concatenate([np.empty(0, np.int64)] + [head["indices"] for head in heads])
        self.indices, first = np.unique(stored, return_index=True)
        self.file = np.repeat(np.arange(len(heads)), counts)[first]
        self.row = first - np.cumsum([0, *counts])[self.file]
        self.extremes = np.concatenate([np.empty((0, 3))] + [head["extremes"] for head in heads])[first]
        self.seconds = float(max((head.get("seconds", 0.0) for head in heads), default=0.0))
        usual = [head.get("usual", head.get("seconds", 0.0)) for head in heads]
        self.usual_seconds = float(np.median(np.repeat(usual, counts))) if heads else 0.0


class StoredRows:
    """Samples that are read from a store on demand."""

    def __init__(self, store: Store, key: str, indices: Indices) -> None:
        self.store, self.key, self.indices = store, key, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, positions: Any) -> Array:
        return self.store.read(self.key, self.indices[positions])
