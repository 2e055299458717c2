"""Which files a command may replace.

A file that the command reads is never replaced. Any other is replaced only if the user passed `--overwrite`,
or if this library wrote it under that very name and it has not changed since.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from platformdirs import user_cache_path

from lightning_dlrom.errors import InputError, StorageError
from lightning_dlrom.storage.files import write_text
from lightning_dlrom.storage.inputs import files_of


@dataclass(frozen=True)
class Protection:
    """Decides, before any work is done, whether a file may be replaced.

    Args:
        reads: What the command reads: files, folders, patterns or FILE:KEY. What names no file is ignored.
        overwrite: Whether the user passed `--overwrite`.
    """

    reads: tuple[str | Path, ...] = ()
    overwrite: bool = False

    def also_reading(self, *more: str | Path | None) -> "Protection":
        """The same, for a command that reads these too."""
        return Protection((*self.reads, *filter(None, more)), self.overwrite)

    def check(self, paths: Iterable[Path], option: str) -> None:
        """Refuse the paths that may not be replaced.

        Args:
            paths: What the command is about to write.
            option: The option that chose them, for the message.
        """
        for path in filter(os.path.lexists, paths):
            if _identity(path) in self._read_files:
                raise InputError(f"{path} is one of the files being read. Choose another {option}.")
            if path.is_dir() and not path.is_symlink():
                raise InputError(f"{path} is a folder, where a file must go. Choose another {option}.")
            if not (self.overwrite or _has_receipt(path)):
                raise InputError(f"{path} exists, and would be replaced. Choose another {option}, or pass --overwrite.")

    @cached_property
    def _read_files(self) -> set[tuple[int, int] | None]:
        return {_identity(file) for spec in self.reads for file in files_of(spec)} - {None}


def keep_receipts(paths: Iterable[Path]) -> None:
    """Note that this library wrote these files, so that the same command may write them again."""
    # Without a receipt, the next command only asks for --overwrite.
    with suppress(OSError, StorageError):
        for path in paths:
            write_text(_receipt(path), _checksum(path))


def _has_receipt(path: Path) -> bool:
    try:
        return not path.is_symlink() and _receipt(path).read_text(encoding="utf-8") == _checksum(path)
    except OSError:
        return False


def _receipt(path: Path) -> Path:
    """Receipts lie in the user's cache, since .npy and .csv have no room for a mark."""
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    return user_cache_path("lightning_dlrom") / ".receipts" / name


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _identity(path: Path) -> tuple[int, int] | None:
    """What all names of one file share, through symbolic and hard links."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
