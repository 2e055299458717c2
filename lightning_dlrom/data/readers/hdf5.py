"""HDF5 files, and MATLAB's use of them. Import this only on use: Firedrake's build of h5py starts MPI."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.sparse as sp

from lightning_dlrom.data.readers.containers import Contents
from lightning_dlrom.data.readers.lazy import Index, Lazy, Reopened, Transposed
from lightning_dlrom.errors import InputError
from lightning_dlrom.storage.hdf5 import opened_to_read

# The attributes in which the CF conventions declare the value that stands for "none".
FILL_ATTRIBUTES = (b"_FillValue", b"missing_value")


class _Filled(Lazy):
    """A dataset with NaN in place of its declared fill values."""

    def __init__(self, dataset: h5py.Dataset, fills: list[Any]) -> None:
        self.dataset, self.shape, self.dtype = dataset, dataset.shape, dataset.dtype
        self.fills = np.concatenate([np.ravel(fill) for fill in fills]).astype(dataset.dtype)

    def _read(self, index: Index) -> Any:
        values = self.dataset[index]
        return np.where(np.isin(values, self.fills), np.nan, values)


def with_fills_as_nan(dataset: h5py.Dataset) -> Any:
    """A dataset, with NaN where it holds a value that it declares to stand for none."""
    fills = [dataset.attrs[name] for name in FILL_ATTRIBUTES if h5py.h5a.exists(dataset.id, name)]
    return _Filled(dataset, fills) if fills and dataset.dtype.kind in "fiu" else dataset


def is_hdf5(path: Path) -> bool:
    """Whether a file has HDF5's signature."""
    return bool(h5py.is_hdf5(path))


def is_firedrake_checkpoint(path: Path) -> bool:
    """Whether a file is a Firedrake CheckpointFile."""
    if not is_hdf5(path):
        return False
    with opened_to_read(path) as file:
        return "topologies" in file


@contextmanager
def open_datasets(path: Path) -> Iterator[Contents]:
    """The datasets of an HDF5 file."""

    def names() -> list[str]:
        # Links are listed without opening what they lead to, which matters with a group for each sample.
        links: list[str] = []
        file.visit_links(links.append)
        groups = {link.rpartition("/")[0] for link in links}
        return [link for link in links if link not in groups]

    def get(name: str) -> Any:
        item = file.get(name) if name else None
        return with_fills_as_nan(item) if isinstance(item, h5py.Dataset) else None

    try:
        with opened_to_read(path) as file:
            yield Contents(names, get, Reopened)
    except OSError as error:
        if "signature not found" in str(error):
            raise InputError(f"{path} is not an HDF5 file. Give it the ending of its real format.") from error
        raise


def _matlab_names(item: Any, name: str) -> Iterator[str]:
    """The arrays in a variable. Cells, and the fields of struct arrays, hold references, numbered from 1."""
    if isinstance(item, h5py.Group) and "MATLAB_sparse" not in item.attrs:
        for field, inner in item.items():
            if not field.startswith("#"):
                yield from _matlab_names(inner, f"{name}/{field}" if name else field)
    elif _holds_references(item):
        for i, reference in enumerate(item[()].ravel()):
            yield from _matlab_names(item.file[reference], f"{name}/{i + 1}")
    else:
        yield name


def _holds_references(item: Any) -> bool:
    return isinstance(item, h5py.Dataset) and h5py.check_ref_dtype(item.dtype) is not None


def _matlab_array(file: h5py.File, name: str) -> Any:
    item: Any = file
    for part in name.split("/"):
        if _holds_references(item) and part.isdigit() and 0 < int(part) <= item.size:
            item = file[item[np.unravel_index(int(part) - 1, item.shape)]]
        elif isinstance(item, h5py.Group) and part and part in item:
            item = item[part]
        else:
            return None
    if "MATLAB_sparse" in item.attrs:
        shape = int(item.attrs["MATLAB_sparse"]), len(item["jc"]) - 1
        return sp.csc_array((item["data"][()], item["ir"][()], item["jc"][()]), shape=shape)
    # MATLAB writes in column-major order, so its arrays appear with their axes reversed.
    return Transposed(item) if isinstance(item, h5py.Dataset) and not _holds_references(item) else None


@contextmanager
def open_matlab(path: Path) -> Iterator[Contents]:
    """The arrays of a MAT-file of version 7.3."""
    with opened_to_read(path) as file:
        yield Contents(lambda: list(_matlab_names(file, "")), lambda name: _matlab_array(file, name), Reopened)
