"""Predictions in the formats that users take them away in."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import torch

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Space
from lightning_dlrom.spaces.paraview import write_vtu
from lightning_dlrom.storage import atomic

SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".mat", ".pt", ".csv", ".vtu")


def check_suffix(path: Path) -> None:
    """Refuse a kind of file that cannot be written, before any work is done."""
    if path.suffix not in SUFFIXES:
        raise InputError(f"Cannot write {path}: its name must end in one of {', '.join(SUFFIXES)}.")


def write_predictions(path: Path, arrays: dict[str, Any], space: Space) -> None:
    """Write arrays["value"]; formats with keys also get the other arrays."""
    check_suffix(path)
    value = arrays["value"]
    if path.suffix == ".vtu":
        write_vtu(path, value, space)
        return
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
