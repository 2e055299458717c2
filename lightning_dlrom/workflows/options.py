"""Options that name Python objects."""

import pkgutil
from pathlib import Path
from typing import Any

from lightning_dlrom.errors import InputError
from lightning_dlrom.surrogate import Surrogate, load


def resolved(names: list[str], option: str) -> list[Any]:
    """The objects that an option names as module:name."""
    try:
        return [pkgutil.resolve_name(name) for name in names]
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {option} {' '.join(names)}: {error}. Give it as module:name.") from error


def opened(surrogate: Path | Surrogate, classes: str | list[str] | None) -> Surrogate:
    """A surrogate from its file, with users' network classes named as module:Class."""
    names = [classes] if isinstance(classes, str) else classes or []
    return surrogate if isinstance(surrogate, Surrogate) else load(surrogate, resolved(names, "--classes"))
