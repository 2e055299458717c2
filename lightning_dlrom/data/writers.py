"""Predictions in the formats that users take them away in."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import torch

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Space
from lightning_dlrom.spaces.paraview import series_grids, series_paths
from lightning_dlrom.storage import Protection, atomic, keep_receipts

SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".mat", ".pt", ".csv", ".vtu")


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

    def check(self, count: int, space: Space) -> None:
        """Refuse a .vtu series that would replace protected files; its names depend on the count of samples."""
        if self.path.suffix == ".vtu":
            self.protection.check(series_paths(self.path, count, space), self.option)

    def write(self, arrays: dict[str, Any], space: Space) -> str:
        """Write arrays["value"], and say where. Formats with keys also get the other arrays."""
        paths = [self.path]
        if self.path.suffix == ".vtu":
            from lightning_dlrom.spaces.formats.vtk import write_grid

            paths = series_paths(self.path, arrays["value"].size // space.size, space)
            for path, grid in zip(paths, series_grids(arrays["value"], space), strict=True):
                with atomic(path) as partial:
                    write_grid(partial, grid)
        else:
            _write_arrays(self.path, arrays, space)
        keep_receipts(paths)
        return str(paths[0]) if len(paths) == 1 else f"{paths[0]} to {paths[-1]}"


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
