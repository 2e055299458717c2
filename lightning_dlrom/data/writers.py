"""Predictions in the formats that users take them away in."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.io
import torch

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Space
from lightning_dlrom.spaces.paraview import series_grids, series_paths
from lightning_dlrom.storage import Protection, atomic, keep_receipts

SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".mat", ".pt", ".csv", ".vtu")
# These hold one array, so each derived output gets a file of its own.
UNKEYED = (".npy", ".csv")


class Predicted(NamedTuple):
    """One output of some samples: its "value" and maybe its "bound" among other arrays, and its space."""

    arrays: dict[str, Any]
    space: Space


class Destination:
    """Where predictions go. What cannot or may not be written is refused here, before any work is done.

    Args:
        path: A file with one of `SUFFIXES`. Several samples or times in .vtu give numbered files beside it.
        protection: Which files may be replaced.
        option: The option that chose the path, for messages.
    """

    def __init__(self, path: Path, protection: Protection, option: str = "--out") -> None:
        if path.suffix not in SUFFIXES:
            raise InputError(f"Cannot write {path}: its name must end in one of {', '.join(SUFFIXES)}.")
        self.path, self.protection, self.option = path, protection, option
        if path.suffix != ".vtu":
            protection.check([path], option)

    def check(self, count: int, space: Space, derived: Iterable[str] = ()) -> None:
        """Refuse to replace protected files whose names depend on the count of samples, or on the derived outputs."""
        if self.path.suffix == ".vtu":
            self.protection.check(series_paths(self.path, count, space), self.option)
        elif self.path.suffix in UNKEYED:
            self.protection.check(map(self._beside, _plain_names(derived)), self.option)

    def _beside(self, name: str) -> Path:
        return self.path.with_stem(f"{self.path.stem}_{name}")

    def write(self, arrays: dict[str, Any], space: Space, derived: Mapping[str, Predicted] | None = None) -> str:
        """Write arrays["value"] and the derived outputs, and say where. Formats with keys also get the other arrays."""
        paths, derived = [self.path], derived or {}
        if self.path.suffix == ".vtu":
            from lightning_dlrom.spaces.formats.vtk import write_grid

            paths = series_paths(self.path, arrays["value"].size // space.size, space)
            values = {name: (one.arrays["value"], one.space) for name, one in derived.items()}
            for path, grid in zip(paths, series_grids(arrays["value"], space, values), strict=True):
                with atomic(path) as partial:
                    write_grid(partial, grid)
        elif self.path.suffix in UNKEYED:
            paths += map(self._beside, _plain_names(derived))
            for path, one in zip(paths, [Predicted(arrays, space), *derived.values()], strict=True):
                _write_arrays(path, *one)
        else:
            _write_arrays(self.path, _with_derived(arrays, derived), space)
        keep_receipts(paths)
        return f"{paths[0]} to {paths[-1]}" if self.path.suffix == ".vtu" and paths[1:] else ", ".join(map(str, paths))


def _plain_names(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Distinct names in letters, digits and _, which MATLAB and file systems take.

    >>> _plain_names(["von Mises", "value"], taken=["value"])
    ['von_Mises', 'value_']
    """
    plain: list[str] = []
    for name in (re.sub(r"\W", "_", name) for name in names):
        while name in (*plain, *taken):
            name += "_"
        plain.append(name)
    return plain


def _with_derived(arrays: dict[str, Any], derived: Mapping[str, Predicted]) -> dict[str, Any]:
    """The solution's arrays, with NAME and bound_NAME for each derived output."""
    names = _plain_names(derived, [key.removeprefix("bound_") for key in arrays])
    arrays = dict(arrays)
    for name, one in zip(names, derived.values(), strict=True):
        arrays[name] = one.arrays["value"]
        if "bound" in one.arrays:
            arrays[f"bound_{name}"] = one.arrays["bound"]
    return arrays


def _write_arrays(path: Path, arrays: dict[str, Any], space: Space) -> None:
    value = arrays["value"]
    with atomic(path) as partial:
        if path.suffix == ".npy":
            np.save(partial, value)
        elif path.suffix == ".npz":
            np.savez(partial, **arrays)
        elif path.suffix == ".mat":
            scipy.io.savemat(partial, arrays)
        elif path.suffix == ".pt":
            torch.save({name: torch.tensor(array) for name, array in arrays.items()}, partial)
        elif path.suffix == ".csv":
            np.savetxt(partial, value.reshape(-1, space.size), fmt="%.17g", delimiter=",")
        else:
            import h5py

            with h5py.File(partial, "w") as file:
                file.update(arrays)
