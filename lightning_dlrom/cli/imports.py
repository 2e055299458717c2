"""A checkpoint's options name classes and functions. Importing one runs code, so the user must name it too."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from lightning_dlrom.errors import InputError

_OBJECT_NAME = re.compile(r"[^\W\d]\w*(?:[.:][^\W\d]\w*)+")


class _Stopped(BaseException):
    """Carries a module's name through the parser, which would take an Exception for a value of the wrong type."""


class _Gate:
    """An import hook that stops the given modules."""

    def __init__(self, modules: set[str]) -> None:
        self.modules = modules

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        others = (finder for finder in sys.meta_path if finder is not self)
        if name in self.modules and any(finder.find_spec(name, path, target) for finder in others):
            raise _Stopped(name)


@contextmanager
def imports_limited(checkpoint: Path | None, saved: Any, given: Any) -> Iterator[None]:
    """Refuse, within this context, to import a module that only a checkpoint names.

    A text such as "mesh.msh" may be a file or a function, and only the option's type tells which.
    So imports are stopped as they are tried. This library and what the recipe has imported are open.

    Args:
        checkpoint: The file, for the message.
        saved: The options that come from it.
        given: The options that come from the user and the recipe.
    """
    trusted = {module for _, name in _object_names(given) if not _is_data(name) for module in _modules(name)}
    closed = {
        module: (key, name)
        for key, name in _object_names(saved)
        for module in _modules(name)
        if module not in trusted and module.partition(".")[0] != "lightning_dlrom"
    }
    gate: Any = _Gate(set(closed))
    sys.meta_path.insert(0, gate)
    try:
        for module, (key, _) in closed.items():
            # Much of the standard library is imported already, and some of its classes start programs.
            if key.endswith("class_path") and module in sys.stdlib_module_names:
                raise _Stopped(module)
        yield
    except _Stopped as stop:
        key, name = closed[stop.args[0]]
        raise InputError(
            f"{checkpoint} asks to import {name}, which would run code that only the checkpoint names. If you trust "
            f"that module, name it yourself: add --{key.removesuffix('.class_path')} {name}"
        ) from None
    finally:
        sys.meta_path.remove(gate)


def _object_names(options: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each value that could name a Python object, with its dotted key."""
    if isinstance(options, str) and _OBJECT_NAME.fullmatch(options.strip()):
        yield key, options.strip()
    elif isinstance(options, str):
        with suppress(yaml.YAMLError, ValueError):  # The parser reads text as YAML, so text can hold more options.
            if (inner := yaml.safe_load(options)) != options:
                yield from _object_names(inner, key)
    elif isinstance(options, Mapping):
        for name, value in options.items():
            yield from _object_names(value, f"{key}.{name}" if key else str(name))
    elif isinstance(options, list | tuple):
        for value in options:
            yield from _object_names(value, key)


def _is_data(name: str) -> bool:
    """Whether a text is FILE[:KEY]. Giving mine.npy vouches for no module `mine`."""
    return Path(name).exists() or Path(name.partition(":")[0]).is_file()


def _modules(name: str) -> list[str]:
    """The modules that looking up an object may import.

    >>> _modules("mine.laws.Layered")
    ['mine', 'mine.laws', 'mine.laws.Layered']
    """
    parts = re.split("[.:]", name)
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
