"""Files that hold arrays by name. Each format only says which names it has, and gives the array of one."""

import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse as sp
import torch

from lightning_dlrom.data.readers.lazy import ALL, Index, KeptOpen, Lazy, Reopened
from lightning_dlrom.errors import InputError
from lightning_dlrom.snapshots import BLOCK_VALUES

_NEVER_LOADED = "which are never loaded, since they can run code"


@dataclass(frozen=True)
class Contents:
    """What an open file holds.

    Attributes:
        names: Lists its arrays, with slashes between the levels.
        get: The array of a name, or None if there is none.
        later: If its arrays can be read only while the file is open, what stands for one of them afterwards.
    """

    names: Callable[[], list[str]]
    get: Callable[[str], Any]
    later: type[Reopened] | None = None


def as_array(value: Any) -> Any:
    """A tensor, a list or a masked array as a NumPy array, with NaN where it was masked."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).to_dense().numpy(force=True)
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor | np.ma.MaskedArray):
        value = [as_array(item) for item in value]
    if np.ma.is_masked(value) and value.dtype.kind in "fiu":
        return np.where(value.mask, np.nan, value.data)
    try:
        return value.toarray() if sp.issparse(value) else np.asarray(value)
    except ValueError as error:
        raise InputError("The samples differ in shape. Put them all on one mesh.") from error


class _Mapped(Lazy):
    """A large .npy file, whose pages are let go once they have been read."""

    def __init__(self, path: Path) -> None:
        self.path, self.array = path, np.load(path, mmap_mode="r")
        self.shape, self.dtype = self.array.shape, self.array.dtype

    def _read(self, index: Index) -> Any:
        block, slowest = np.asarray(self.array[index]), index[-1 if np.isfortran(self.array) else 0]
        # A read across the slowest axis touches every page, as the next one will.
        if not (isinstance(slowest, slice) and slowest == ALL):
            self.array = np.load(self.path, mmap_mode="r")
        return block


def _without_objects(load: Callable[[], Any], name: object) -> Any:
    try:
        return load()
    except ValueError as error:
        if "allow_pickle" not in str(error) and "Python objects" not in str(error):
            raise
        problem = "is no NumPy file, or holds" if "contains pickled" in str(error) else "holds"
        raise InputError(
            f"{name} {problem} Python objects, such as a dict or arrays of unlike shapes, {_NEVER_LOADED}. "
            "Save each array under a key of its own with numpy.savez."
        ) from error


@contextmanager
def _numpy(path: Path) -> Iterator[Contents]:
    is_large = path.stat().st_size > 8 * BLOCK_VALUES
    loaded = _without_objects(lambda: np.load(path, mmap_mode="r" if is_large else None, allow_pickle=False), path)
    if isinstance(loaded, np.ndarray):
        yield Contents(lambda: [""], {"": _Mapped(path) if is_large else loaded}.get)
        return
    with loaded:
        get = cache(lambda name: _without_objects(lambda: loaded.get(name), f"{path}:{name}"))
        yield Contents(lambda: loaded.files, get)


def _torch_leaves(content: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    is_records = isinstance(content, list) and content and isinstance(content[0], Mapping | tuple)
    if isinstance(content, tuple) or is_records:
        content = dict(enumerate(content))
    if isinstance(content, Mapping):
        for key, value in content.items():
            yield from _torch_leaves(value, f"{name}/{key}" if name else str(key))
    else:
        yield name, content


@contextmanager
def _torch(path: Path) -> Iterator[Contents]:
    try:
        leaves = dict(_torch_leaves(torch.load(path, map_location="cpu", weights_only=True)))
    except pickle.UnpicklingError as error:
        problem = "holds" if zipfile.is_zipfile(path) else "is no file of torch.save, or holds"
        raise InputError(
            f"{path} {problem} Python objects besides tensors, {_NEVER_LOADED}. Save a tensor, or a dict of tensors."
        ) from error
    yield Contents(lambda: list(leaves), lambda name: as_array(leaves[name]) if name in leaves else None)


def _matlab_leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The arrays in a variable. The entries of cells and of struct arrays are numbered from 1, as in MATLAB."""
    is_struct = bool(value.dtype.names)
    if is_struct and value.size == 1:
        for field in value.dtype.names:
            yield from _matlab_leaves(value.ravel()[0][field], f"{name}/{field}")
    elif is_struct or value.dtype == object:
        entries = value.ravel(order="F")
        for i in range(len(entries)):
            yield from _matlab_leaves(entries[i : i + 1] if is_struct else entries[i], f"{name}/{i + 1}")
    else:
        yield name, value


@contextmanager
def _matlab(path: Path) -> Iterator[Contents]:
    from lightning_dlrom.data.readers import hdf5

    if hdf5.is_hdf5(path):
        with hdf5.open_matlab(path) as contents:
            yield contents
        return
    try:
        scipy.io.matlab.matfile_version(path)
    except ValueError as error:
        raise InputError(f"{path} is not a binary MAT-file. Save it with -v7, or as .txt if it is a table.") from error
    loaded: dict[str, dict[str, Any]] = {}

    def leaves(variable: str) -> dict[str, Any]:
        if variable not in loaded:
            value = scipy.io.loadmat(path, variable_names=[variable]).get(variable)
            loaded[variable] = {} if value is None else dict(_matlab_leaves(value, variable))
        return loaded[variable]

    def names() -> list[str]:
        variables = scipy.io.whosmat(path)
        return [
            leaf for name, _, kind in variables for leaf in (leaves(name) if kind in ("struct", "cell") else [name])
        ]

    yield Contents(names, lambda name: leaves(name.partition("/")[0]).get(name))


class _Variable(Lazy):
    """A NetCDF variable, unpacked by the library, with NaN where it is masked."""

    def __init__(self, variable: Any) -> None:
        self.variable, self.shape, self.dtype = variable, variable.shape, np.dtype(variable.dtype)
        self.chunks = None if variable.chunking() == "contiguous" else variable.chunking()  # As h5py says it.

    def _read(self, index: Index) -> Any:
        return as_array(self.variable[index or ...])


def _netcdf_leaves(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield from ((prefix + name, variable) for name, variable in group.variables.items())
    for name, inner in group.groups.items():
        yield from _netcdf_leaves(inner, f"{prefix}{name}/")


@contextmanager
def _netcdf(path: Path) -> Iterator[Contents]:
    import netCDF4

    with netCDF4.Dataset(path) as file:
        leaves = dict(_netcdf_leaves(file))
        # Coordinates can be asked for, but are not offered.
        data = [name for name, variable in leaves.items() if variable.dimensions != (variable.name,)]
        yield Contents(lambda: data, lambda name: _Variable(leaves[name]) if name in leaves else None, KeptOpen)


def _hdf5(path: Path) -> AbstractContextManager[Contents]:
    from lightning_dlrom.data.readers.hdf5 import open_datasets

    return open_datasets(path)


CONTAINERS: dict[str, Callable[[Path], AbstractContextManager[Contents]]] = {
    **dict.fromkeys((".npy", ".npz"), _numpy),
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".he5"), _hdf5),
    **dict.fromkeys((".nc", ".nc4", ".cdf"), _netcdf),
    ".mat": _matlab,
    **dict.fromkeys((".pt", ".pth"), _torch),
}
