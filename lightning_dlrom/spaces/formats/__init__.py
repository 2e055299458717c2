"""Files that hold a mesh, and maybe values on it. Each family of formats has a module, which is imported on use."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from lightning_dlrom.errors import DLROMError, InputError
from lightning_dlrom.spaces.elements import check_kinds
from lightning_dlrom.spaces.formats.steps import Step
from lightning_dlrom.spaces.mesh import Mesh
from lightning_dlrom.storage.files import cause_of

# The module for each format that can hold values. It has `read_mesh(path)` and `read_steps(path)`.
FAMILIES = {
    **dict.fromkeys((".pvd", ".pvtu", ".vtu", ".vtk", ".vtm", ".vtp", ".vti", ".vtr", ".vts"), "vtk"),
    **dict.fromkeys((".xdmf", ".xmf"), "xdmf"),
    **dict.fromkeys((".e", ".exo", ".ex2", ".exii", ".g", ".gen"), "exodus"),
}


def open_mesh(path: Path) -> Mesh:
    """The mesh of a file, or of the first step of a series."""
    with explained(path):
        mesh = _family(path).read_mesh(path)
        check(mesh, path)
    return mesh


def read_steps(path: Path) -> Iterator[Step]:
    """The steps of a file with a suffix in `FAMILIES`, in the order in which they were written.

    Their arrays are read later, so use them within `explained`.
    """
    return _family(path).read_steps(path)


def check(mesh: Mesh, source: object) -> None:
    """Refuse a mesh that no space can be built on."""
    mesh.check(source)
    check_kinds(mesh, source)


def _family(path: Path) -> Any:
    return import_module(f"{__name__}.{FAMILIES.get(path.suffix.lower(), 'others')}")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn whatever a library raises into one clear error. It does not show whether the file is damaged."""
    if not path.exists():
        raise InputError(f"Cannot read the mesh {path}: it does not exist. Check the path.")
    try:
        yield
    except DLROMError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read {path} ({cause_of(error)}). If it was cut short, write it again; if it is sound, save it as "
            ".vtu."
        ) from error
