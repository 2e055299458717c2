"""From the text FILE:KEY, or from an array in memory, to a source."""

import glob
import os
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse as sp

from lightning_dlrom.data.readers.cases import stack_meshes, stack_tables
from lightning_dlrom.data.readers.containers import CONTAINERS, as_array
from lightning_dlrom.data.readers.folders import Kinds, find_cases
from lightning_dlrom.data.readers.keyed import REMEDY, find, opened, read_variables, sliced
from lightning_dlrom.data.readers.keys import split_cut
from lightning_dlrom.data.readers.lazy import Index
from lightning_dlrom.data.readers.meshes import MESH_SUFFIXES, read_checkpoint, read_mesh_file
from lightning_dlrom.data.readers.points import with_points_checked
from lightning_dlrom.data.readers.source import Source
from lightning_dlrom.data.readers.tables import read_table
from lightning_dlrom.errors import InputError
from lightning_dlrom.storage import reading
from lightning_dlrom.storage.inputs import split_key

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".xlsx", ".xlsm", ".xls", ".ods")
KINDS = Kinds(dict.fromkeys((*CONTAINERS, *TABLE_SUFFIXES, *MESH_SUFFIXES)), MESH_SUFFIXES)


def read(given: Any, role: str, like: Source | None = None) -> Source:
    """A source from files, or from memory.

    Args:
        given: "FILE[:KEY]", where FILE may be a folder or a pattern with a file for each case; or an array, a tensor
            or a pandas DataFrame. A source that has been read stays as it is.
        role: What messages call an array in memory.
        like: A source whose mesh a mesh file must have.

    Returns:
        The source. Its array may still be on disk.
    """
    if isinstance(given, Source):
        return given
    if not isinstance(given, str | Path):
        return _in_memory(given, role)
    (path, key), name = split_key(given), os.fspath(given)
    like = like if like is not None and like.space is not None else None
    if not path.is_dir() and (path.exists() or not glob.has_magic(str(path))):
        return with_points_checked(_read_files([path], None, key, name, like), like)
    found = find_cases(str(path), KINDS)
    paths = [Path(found.root + case) for case in found.names]
    source = _read_files(paths, found.names if len(paths) > 1 else None, key, name, like)
    return with_points_checked(replace(source, notes=found.notes + source.notes), like)


def _in_memory(given: Any, role: str) -> Source:
    # Whoever has a dataset has imported h5py, which must not be imported for nothing.
    if "h5py" in sys.modules and isinstance(given, sys.modules["h5py"].Dataset):
        from lightning_dlrom.data.readers.hdf5 import with_fills_as_nan

        return Source(with_fills_as_nan(given), role)
    columns = list(getattr(given, "columns", ()))
    if columns and all(isinstance(column, str) for column in columns):
        return Source(as_array(given), role, 0, columns=columns, table=True)
    return Source(as_array(given), role)


def _read_files(paths: list[Path], cases: list[str] | None, key: str | None, name: str, like: Source | None) -> Source:
    """One file, or with the names of `cases` one for each."""
    suffix = paths[0].suffix.lower()
    with reading(paths[0], REMEDY):
        if suffix not in KINDS.known:
            raise InputError(f"{paths[0]} is of no known kind. Give one of: {' '.join(KINDS.known)}.")
        is_container = suffix in CONTAINERS and not _is_checkpoint(paths[0])
    if is_container:
        return read_variables(paths, cases, key, name)
    # Brackets without a colon may belong to the name of a column, as in u[0].
    key, cut = (key, None) if suffix in TABLE_SUFFIXES and ":" not in (key or "") else split_cut(key)
    if cases is None:
        return sliced(_read_one(key, name, paths[0], like), cut)
    return _read_cases(paths, cases, key, cut, name, like)


def _read_cases(
    paths: list[Path], cases: list[str], key: str | None, cut: Index | None, name: str, like: Source | None
) -> Source:
    read_one = partial(_read_one, key, None)
    first = read_one(paths[0], like)
    if first.space is not None:
        return stack_meshes(paths, cases, first, read_one, cut, name)
    wanted = first.columns if key else None
    if wanted and first.shape[0] > 1:
        # The other columns are read too if they can be, since coordinates show the order of the rows.
        with suppress(InputError):
            whole = _read_one(None, None, paths[0], None)
            if set(wanted) < set(whole.columns or []):
                first, read_one = whole, partial(_read_one, None, None)
    return sliced(replace(stack_tables(paths, first, read_one, wanted, name), cases=cases), cut)


def _read_one(key: str | None, name: str | None, path: Path, like: Source | None) -> Source:
    """A table, a mesh file or a Firedrake checkpoint."""
    suffix, name = path.suffix.lower(), name or str(path)
    with reading(path, REMEDY):
        if suffix in MESH_SUFFIXES:
            return read_mesh_file(path, key, name, like)
        return read_table(path, key, name) if suffix in TABLE_SUFFIXES else read_checkpoint(path, key, name)


def _is_checkpoint(path: Path) -> bool:
    if CONTAINERS[path.suffix.lower()] is not CONTAINERS[".h5"]:
        return False
    from lightning_dlrom.data.readers.hdf5 import is_firedrake_checkpoint

    return is_firedrake_checkpoint(path)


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
                with opened(path) as contents:
                    matrix = contents.get(find(path, contents, key).members[0])
                given = matrix if sp.issparse(matrix) else given
    if not sp.issparse(given):
        dense = np.squeeze(read(given, "the mass matrix").array[...])
        given = sp.diags_array(dense.astype(float)) if dense.ndim == 1 else dense
    return sp.csr_array(given, dtype=np.float64)
