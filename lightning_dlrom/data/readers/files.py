"""Which library reads which file."""

import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse as sp
import torch

from lightning_dlrom.data.readers.meshes import read_vtu_folder, read_xdmf
from lightning_dlrom.data.readers.source import Source, choose_key
from lightning_dlrom.data.readers.tables import read_table
from lightning_dlrom.errors import InputError
from lightning_dlrom.storage import reading


def split_key(spec: str | Path) -> tuple[Path, str | None]:
    """FILE and KEY of "FILE[:KEY]". Either may hold colons."""
    text = os.fspath(spec)
    cuts = [len(text), *(i for i, letter in enumerate(text) if letter == ":")]
    cut = next((i for i in cuts if i and Path(text[:i]).expanduser().exists()), cuts[-1])
    return Path(text[:cut]).expanduser(), text[cut + 1 :] or None


def read(given: Any, role: str) -> Source:
    """A source from "FILE[:KEY]", or from an array or tensor in memory that messages call `role`."""
    if not isinstance(given, str | Path):
        return Source(_as_array(given), role)
    path, key = split_key(given)
    reader = read_vtu_folder if path.is_dir() else READERS.get(path.suffix.lower())
    with reading(path, "If it was cut short, copy or write it again."):
        if reader is None:
            raise InputError(
                f"{path} is of no known kind. Give a folder of .vtu files, or one of: {', '.join(READERS)}."
            )
        return reader(path, key, os.fspath(given))


def read_matrix(given: Any) -> sp.csr_array:
    """A sparse or dense matrix, or its diagonal, from a file or from memory."""
    if isinstance(given, str | Path):
        path, key = split_key(given)
        with reading(path, "Save it with scipy.sparse.save_npz, or as .mtx, .mat or .npy."):
            if path.suffix == ".mtx":
                given = scipy.io.mmread(path)
            elif path.suffix == ".npz" and key is None and "format" in np.load(path):
                given = sp.load_npz(path)
            elif path.suffix == ".mat":
                from lightning_dlrom.data.readers.hdf5 import matlab_matrix

                given = matlab_matrix(path, key)
    if not sp.issparse(given):
        dense = np.squeeze(read(given, "the mass matrix").array[...])
        given = sp.diags_array(dense.astype(float)) if dense.ndim == 1 else dense
    return sp.csr_array(given, dtype=np.float64)


def _as_array(value: Any) -> Any:
    import h5py

    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        value = [_as_array(item) for item in value]
    try:
        return value if isinstance(value, h5py.Dataset) else np.asarray(value)
    except ValueError as error:
        raise InputError("The samples differ in shape. Put them all on one mesh.") from error


def _npy(path: Path, key: str | None, name: str) -> Source:
    if key is not None:
        raise InputError(f"{path} holds one array and has no keys. Leave out ':{key}'.")
    return Source(np.load(path, mmap_mode="r", allow_pickle=False), name)


def _npz(path: Path, key: str | None, name: str) -> Source:
    with np.load(path, allow_pickle=False) as file:
        return Source(file[choose_key(path, key, file.files)], name)


def _hdf5(path: Path, key: str | None, name: str) -> Source:
    from lightning_dlrom.data.readers import hdf5

    return (hdf5.read_matlab if path.suffix.lower() == ".mat" else hdf5.read_hdf5)(path, key, name)


def _leaves(content: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(content, tuple):
        content = dict(enumerate(content))
    if isinstance(content, Mapping):
        for key, value in content.items():
            yield from _leaves(value, f"{prefix}/{key}" if prefix else str(key))
    else:
        yield prefix, content


def _torch(path: Path, key: str | None, name: str) -> Source:
    try:
        leaves = dict(_leaves(torch.load(path, map_location="cpu", weights_only=True)))
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds Python objects besides tensors; those are never loaded, since they "
            "can run code. Save a tensor, or a dict of tensors."
        ) from error
    return Source(_as_array(leaves[choose_key(path, key, leaves)]), name)


READERS: dict[str, Callable[[Path, str | None, str], Source]] = {
    ".npy": _npy,
    ".npz": _npz,
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".mat"), _hdf5),
    **dict.fromkeys((".pt", ".pth"), _torch),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".dat", ".xlsx", ".xlsm", ".xls", ".ods"), read_table),
    **dict.fromkeys((".xdmf", ".xmf"), read_xdmf),
}
