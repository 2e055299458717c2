"""HDF5 and MATLAB files. Import this only on use: Firedrake's build of h5py starts MPI."""

from pathlib import Path
from typing import Any

import h5py
import scipy.io
import scipy.sparse as sp

from lightning_dlrom.data.readers.meshes import read_checkpoint
from lightning_dlrom.data.readers.source import Source, choose_key


def _datasets(file: h5py.File) -> list[str]:
    names: list[str] = []
    file.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
    return [name for name in names if not name.startswith("#")]


def read_hdf5(path: Path, key: str | None, name: str) -> Source:
    """A dataset, or the functions of a Firedrake checkpoint."""
    file = h5py.File(path, "r", locking=False)
    if "topologies" in file:
        file.close()
        return read_checkpoint(path, key, name)
    return Source(file[choose_key(path, key, _datasets(file))], name)


class _Transposed:
    """MATLAB writes HDF5 in column-major order, so its arrays appear with their axes reversed."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self.dataset, self.shape, self.dtype = dataset, dataset.shape[::-1], dataset.dtype

    def __getitem__(self, index: Any) -> Any:
        index = index if isinstance(index, tuple) else ()
        return self.dataset[(*index, *[slice(None)] * (len(self.shape) - len(index)))[::-1]].T


def _matlab_variable(path: Path, key: str | None) -> Any:
    key = choose_key(path, key, (variable[0] for variable in scipy.io.whosmat(path)))
    return scipy.io.loadmat(path, variable_names=[key])[key]


def matlab_matrix(path: Path, key: str | None) -> Any:
    """A sparse or dense matrix of a .mat file."""
    if not h5py.is_hdf5(path):
        return _matlab_variable(path, key)
    with h5py.File(path, "r", locking=False) as file:
        item = file[choose_key(path, key, (name for name in file if not name.startswith("#")))]
        if "MATLAB_sparse" not in item.attrs:
            return item[()].T
        shape = int(item.attrs["MATLAB_sparse"]), len(item["jc"]) - 1
        return sp.csc_array((item["data"][()], item["ir"][()], item["jc"][()]), shape=shape)


def read_matlab(path: Path, key: str | None, name: str) -> Source:
    """A variable of a .mat file of any version."""
    if h5py.is_hdf5(path):
        file = h5py.File(path, "r", locking=False)
        return Source(_Transposed(file[choose_key(path, key, _datasets(file))]), name)
    variable = _matlab_variable(path, key)
    return Source(variable.toarray() if sp.issparse(variable) else variable, name)
