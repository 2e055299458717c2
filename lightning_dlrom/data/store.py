"""A generated set on disk: a folder with `set.h5`, and a file for each finished chunk of solves.

Files are written once, whole, and never changed, so readers need no lock and a kill loses no chunk.
"""

import io
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_dlrom.errors import StorageError
from lightning_dlrom.snapshots import IN_MEMORY_BYTES
from lightning_dlrom.spaces import Array, Indices, Space
from lightning_dlrom.storage import Format
from lightning_dlrom.storage.hdf5 import read_tree, write_tree

if TYPE_CHECKING:
    from lightning_dlrom.nn.samplers import Sampler

SET = Format("snapshot set", 1)
CHUNK = Format("snapshot chunk", 1)

_DAMAGED_SET = "Move its folder away, and the set will be solved again."
_DAMAGED_CHUNK = "Delete that one file, and its samples will be solved again."


def write_chunk(folder: Path, indices: Indices, inputs: Array, outputs: Array) -> None:
    """Store finished solves."""
    extremes = np.column_stack([inputs.max(axis=1), -inputs.min(axis=1), np.abs(outputs).max(axis=1)])
    tree = {"indices": indices, "inputs": inputs, "outputs": outputs, "extremes": extremes}
    write_tree(folder / f"samples-{indices[0]:08d}-{len(indices)}.h5", CHUNK, tree)


class Store:
    """The set in a folder, as it was when this was made.

    Attributes:
        about: The problem's name, backend, seed, law signature and number of parameters.
        indices: The stored samples, in increasing order.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.parent if folder.name == "set.h5" else folder
        if not (self.folder / "set.h5").exists():
            raise StorageError(f"{folder} is not a snapshot set. Give the folder that `generate` printed.")
        self.about: dict[str, Any] = self._read("about")
        self._files = sorted(self.folder.glob("samples-*.h5"))
        heads = [read_tree(path, CHUNK, _DAMAGED_CHUNK, ("indices", "extremes")) for path in self._files]
        counts = [len(head["indices"]) for head in heads]
        stored = np.concatenate([np.empty(0, np.int64)] + [head["indices"] for head in heads])
        self.indices, first = np.unique(stored, return_index=True)
        self._file = np.repeat(np.arange(len(heads)), counts)[first]
        self._row = first - np.cumsum([0, *counts])[self._file]
        self._extremes = np.concatenate([np.empty((0, 3))] + [head["extremes"] for head in heads])[first]

    @classmethod
    def create(cls, folder: Path, about: dict[str, Any], spaces: list[Space], sampler: "Sampler") -> "Store":
        """Start an empty set."""
        import torch

        from lightning_dlrom.nn.frozen import freeze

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

        from lightning_dlrom.nn.frozen import thaw

        return thaw(torch.load(io.BytesIO(self._read("sampler")), weights_only=True), classes)

    def witnesses(self) -> Indices:
        """The first sample and the most extreme ones, which an edit to a solver is likeliest to change."""
        return np.unique(self.indices[[0, *self._extremes.argmax(axis=0)]]) if len(self.indices) else self.indices

    def read(self, key: str, indices: Indices) -> Array:
        """The "inputs" or "outputs" of stored samples."""
        places = np.searchsorted(self.indices, indices)
        result = np.empty((len(indices), self.spaces[key == "outputs"].size))
        for file in np.unique(self._file[places]):
            wanted = np.flatnonzero(self._file[places] == file)
            result[wanted] = read_tree(self._files[file], CHUNK, _DAMAGED_CHUNK, (key,))[key][self._row[places[wanted]]]
        return result

    def rows(self, key: str, indices: Indices) -> "Array | StoredRows":
        """As `read`, but left on disk if large."""
        small = 8 * len(indices) * self.spaces[key == "outputs"].size <= IN_MEMORY_BYTES
        return self.read(key, indices) if small else StoredRows(self, key, indices)


class StoredRows:
    """Samples that are read from a store on demand."""

    def __init__(self, store: Store, key: str, indices: Indices) -> None:
        self.store, self.key, self.indices = store, key, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, positions: Any) -> Array:
        return self.store.read(self.key, self.indices[positions])
