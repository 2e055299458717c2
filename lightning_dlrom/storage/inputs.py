"""Which files the text FILE[:KEY] stands for. The readers and the protection of what they read both go by this."""

# Paths are plain text here, since making a Path takes a tenth as long as reading a small file.
# ruff: noqa: PTH111, PTH112, PTH118, PTH207, PTH208

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from html import unescape
from itertools import chain
from pathlib import Path

# Every run of this library leaves this file in its folder.
RUN_LOCK = ".lightning_dlrom.lock"
# XML files that keep their arrays in other files. They name those in an attribute, or as FILE:/dataset in an element.
INDEX_SUFFIXES = (".xdmf", ".xmf", ".pvd", ".pvtu", ".vtm")
_NAMED_IN_INDEX = re.compile(r"""(?:file|Source|href)\s*=\s*["']([^"']+)["']|>\s*([^<>\s:][^<>\n:]*):""")


def split_key(spec: str | Path) -> tuple[Path, str | None]:
    """FILE and KEY of "FILE[:KEY]". Either may hold colons, and FILE may be a pattern."""
    text = os.fspath(spec)
    colons = [i for i, letter in enumerate(text) if i and letter == ":"]
    brackets = [i for i, letter in enumerate(text) if i and letter == "["]

    def file(end: int) -> Path:
        return Path(os.path.expanduser(text[:end]))  # Path's own raises on text that is no path.

    def matches(end: int) -> bool:
        return any(glob.iglob(str(file(end)), recursive=True))

    ends = chain(
        (end for end in (len(text), *colons) if file(end).exists()),
        (end for end in brackets if file(end).is_file()),  # A slice needs no colon before it.
        filter(matches, (*colons, len(text))),
        filter(matches, brackets[-1:] if text.endswith("]") else []),
        # Nothing is there, so this only words the message.
        (end for end in colons if file(end).suffix),
    )
    end = next(ends, colons[-1] if colons else len(text))
    return file(end), text[end:].removeprefix(":") or None


def entries_of(place: str) -> list[str]:
    """What a folder holds or a pattern matches, without hidden files and the folders of this library's runs."""
    if os.path.isdir(place):
        prefix = os.path.join(place, "")
        entries = [prefix + name for name in os.listdir(place) if not name.startswith((".", "~$", "__MACOSX"))]
    else:
        entries = glob.glob(place, recursive=True)
    return [entry for entry in entries if not os.access(os.path.join(entry, RUN_LOCK), os.F_OK)]


def files_within(place: str) -> list[str]:
    """The files among those entries, and those at any depth of the folders among them."""
    return [file for entry in entries_of(place) for file in (files_within(entry) if os.path.isdir(entry) else [entry])]


def files_of(spec: str | Path) -> set[Path]:
    """Every file that reading FILE[:KEY] may open, and the other files of its cases' folders."""
    place = split_key(spec)[0]
    waiting = [place]
    if not place.is_file():
        with suppress(OSError):  # The reader reports what cannot be read.
            waiting = list(map(Path, files_within(str(place))))
    found: set[Path] = set()
    while waiting:
        if (path := waiting.pop()) not in found:
            found.add(path)
            waiting += _named_in(path)
    return found


def _named_in(path: Path) -> Iterator[Path]:
    """The files that an index names."""
    if path.suffix.lower() in INDEX_SUFFIXES:
        with suppress(OSError):
            for attribute, text in set(_NAMED_IN_INDEX.findall(path.read_text(encoding="utf-8", errors="replace"))):
                yield Path(os.path.realpath(path.parent / unescape(attribute or text)))
