"""Nested dicts of arrays and plain values in HDF5."""

import io
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.storage.files import Format, atomic, map_leaves, reading


def write_tree(path: Path, kind: Format, tree: dict[str, Any]) -> None:
    """Store arrays as checksummed datasets, and the rest as JSON that points to them."""
    import h5py  # Firedrake's build starts MPI, which `--help` should not wait for.

    # Built in memory: HDF5 can crash the process when the disk fills while a file is open.
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        names = {id(value): key for key, value in tree.items()}

        def store(array: np.ndarray[Any, Any]) -> dict[str, str]:
            name = names.pop(id(array), f"array-{len(file)}")
            checked = {"fletcher32": True, "chunks": array.shape} if array.size else {}
            file.create_dataset(name, data=array, **checked)
            return {"$dataset": name}

        file.attrs.update(kind.stamp)
        file["tree"] = json.dumps(map_leaves(tree, np.ndarray, store))
    with atomic(path) as partial:
        partial.write_bytes(image.getbuffer())


@contextmanager
def opened_to_read(path: Path) -> Iterator[Any]:
    """An `h5py.File` to read from, whoever else has it open."""
    import h5py

    with ExitStack() as stack:
        file = None
        # No lock is taken, since clusters' file systems may have none. But if this process has the file open already,
        # HDF5 opens it again only with the same settings.
        for locking in (False, None):
            with suppress(OSError):
                file = h5py.File(path, "r", locking=locking)
                break
        # HDF5 refuses by name a file that another process has marked as being written.
        yield stack.enter_context(file or h5py.File(stack.enter_context(path.open("rb")), "r"))


def read_tree(path: Path, kind: Format, remedy: str, keys: tuple[str, ...] | None = None) -> dict[str, Any]:
    """Read what `write_tree` stored, or only those of the given keys that it has."""
    with reading(path, remedy), opened_to_read(path) as file:
        kind.check(file.attrs, path)
        tree = json.loads(file["tree"][()])

        def fetch(node: Any) -> Any:
            if isinstance(node, dict):
                return file[node["$dataset"]][()] if "$dataset" in node else {k: fetch(v) for k, v in node.items()}
            return [fetch(item) for item in node] if isinstance(node, list) else node

        return {key: fetch(tree[key]) for key in keys or tree if key in tree}
