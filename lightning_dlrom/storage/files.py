"""Atomic writes and format versions."""

import errno
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_dlrom.errors import DLROMError, StorageError

# Hexadecimal digits that keep apart the partial files of processes that write one path.
_TAG_LENGTH = 8
# As much of a library's message as fits in two lines.
_CAUSE_LENGTH = 160
# Errors of the system that say nothing of what a file holds.
_ABOUT_ACCESS = (errno.EACCES, errno.EPERM, errno.ENOENT, errno.EISDIR, errno.EMFILE, errno.EAGAIN)


@dataclass(frozen=True)
class Format:
    """A kind of stored file, and the newest version of it that this release knows."""

    name: str
    version: int

    @property
    def stamp(self) -> dict[str, Any]:
        """The entries that mark a file as being of this format."""
        return {"format": f"lightning_dlrom.{self.name}", "version": self.version}

    def check(self, content: object, source: object) -> None:
        """Refuse what is of another format, or of a newer version."""
        if not isinstance(content, Mapping) or content.get("format") != self.stamp["format"]:
            raise StorageError(f"{source} is not a lightning_dlrom {self.name}. Check the path.")
        if content["version"] > self.version:
            raise StorageError(
                f"{source} has {self.name} format version {content['version']}, but this release "
                f"reads up to version {self.version}. Upgrade lightning_dlrom."
            )


def partial_name(path: Path) -> Path:
    """A new hidden name beside a file, for while it is being written."""
    return path.with_name(f".partial-{uuid.uuid4().hex[:_TAG_LENGTH]}-{path.name}")


def partial_pattern(pattern: str) -> str:
    """The glob pattern for the partial files of those that match a pattern."""
    path = Path(pattern)
    return str(path.with_name(f".partial-{'[0-9a-f]' * _TAG_LENGTH}-{path.name}"))


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it has been written whole."""
    partial = partial_name(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose a writable "
            "folder; what was stored before is intact."
        ) from error


@contextmanager
def reading(path: Path, remedy: str) -> Iterator[None]:
    """Turn whatever a library raises on a file that it cannot read into one short error that names the cause."""
    if not path.exists():
        raise StorageError(f"{path} does not exist. Check the path.")
    try:
        yield
    except DLROMError:
        raise
    except Exception as error:
        raise StorageError(f"Cannot read {path}: {_why_unreadable(path, error, remedy)}") from error


def cause_of(error: Exception) -> str:
    """The start of a library's own message."""
    return str(error).partition("\n")[0][:_CAUSE_LENGTH] or type(error).__name__


def _why_unreadable(path: Path, error: Exception, remedy: str) -> str:
    """The cause and its remedy. A file is called damaged only if nothing else explains the error."""
    cause = cause_of(error)
    if isinstance(error, MemoryError):
        return "it does not fit in memory. Save it as .npy or .h5, which are read a part at a time."
    if isinstance(error, ImportError):
        return f"a library that it needs is missing ({cause}). Install that."
    if isinstance(error, OSError) and error.errno in _ABOUT_ACCESS:
        return f"{os.strerror(error.errno).lower()}. Check {error.filename or 'the path'}."
    if isinstance(error, NotImplementedError) or re.search(r"plugin|filter.*(not registered|undefined)", cause.lower()):
        return (
            f"it is stored in a way that the library here does not read ({cause}). Save it again with default settings."
        )
    if path.is_file() and not path.stat().st_size:
        return f"it is empty. {remedy}"
    return f"it is damaged or of another kind ({cause}). {remedy}"


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    """Write strict JSON atomically; arrays become lists."""
    write_text(path, json.dumps(content, indent=2, allow_nan=False, default=lambda x: x.tolist()) + "\n")


def map_leaves(tree: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """Copy nested dicts, lists and tuples, converting each leaf of the given kind."""
    if isinstance(tree, kind):
        return convert(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(value, kind, convert) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map_leaves(value, kind, convert) for value in tree)
    return tree
