"""The slice in a key, and the arrays that a key names in a file that holds several."""

import re
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase

from lightning_dlrom.data.readers.case_names import in_order
from lightning_dlrom.data.readers.lazy import Index
from lightning_dlrom.data.readers.source import choose_key
from lightning_dlrom.errors import InputError
from lightning_dlrom.snapshots import MIN_SNAPSHOTS

_SLICE = re.compile(r"\s*(-?\d+)?\s*:\s*(-?\d+)?\s*(?::\s*([1-9]\d*)?\s*)?")
_CUT = re.compile(r"(.*?)\[([-\d\s:,.\[\]]*)\]\s*")


def split_cut(key: str | None) -> tuple[str | None, Index | None]:
    """The name in a key, and the slice that follows it, if any.

    >>> split_cut("u[:, 0]")
    ('u', (slice(None, None, None), 0))
    """
    if key is None or not (found := _CUT.fullmatch(key)):
        return key, None
    entries: list[object] = []
    for text in found[2].split(","):
        if bounds := _SLICE.fullmatch(text):
            entries.append(slice(*(None if bound is None else int(bound) for bound in bounds.groups())))
        elif re.fullmatch(r"\s*-?\d+\s*", text):
            entries.append(int(text))
        elif text.strip() == "..." and ... not in entries:
            entries.append(...)
        else:
            raise InputError(f"Cannot read the slice in {key!r}. Write numbers and forward slices, as in u[::2,-1].")
    return found[1].strip() or None, tuple(entries)


def split_names(key: str) -> list[str]:
    """The keys in a list with commas.

    >>> split_names("p[:,0], U")
    ['p[:,0]', 'U']
    """
    return list(dict.fromkeys(part.strip() for part in re.split(r",(?![^\[]*\])", key) if part.strip()))


@dataclass(frozen=True)
class Place:
    """Where one variable lies in a file.

    Attributes:
        members: The name of its array, or of its array in each case.
        cases: What tells the members apart, if there is one for each case.
    """

    members: list[str]
    cases: list[str] | None = None


def locate(file: object, key: str | None, names: list[str]) -> Place:
    """The array that a key names among a file's `names`, or else its array in each case.

    A key may leave out the part of a path that counts the cases, or have `*` there. Dots may stand for slashes.

    >>> locate("a.h5", "runs.u", ["runs/10/u", "runs/9/u", "x"])
    Place(members=['runs/9/u', 'runs/10/u'], cases=['runs/9/u', 'runs/10/u'])
    """
    keys = [] if key is None else list(dict.fromkeys([key.strip("/"), key.strip("/").replace(".", "/")]))
    if exact := next((each for each in keys if each in names), None):
        return Place([exact])
    patterns = _patterns(names)
    if key is None and len(patterns) == 1:
        keys = patterns
    for each in keys:
        members = [name for name in names if fnmatchcase(name, each)] or _in_each_case(each, names)
        if len(members) == 1:
            return Place(members)
        if members:
            return Place(in_order(members), in_order(members))
    return Place([choose_key(file, key, patterns)])


def _in_each_case(key: str, names: list[str]) -> list[str]:
    """The names that are the key with one more part, or that end in it."""
    parts = key.split("/")
    prefix, ending = f"{key}/", f"/{key}"
    if members := [name for name in names if name.startswith(prefix) and "/" not in name[len(prefix) :]]:
        # The fields of a struct are not cases.
        return members if all(re.search(r"\d", name[len(prefix) :]) for name in members) else []
    for at in range(1, len(parts)):
        pattern = re.compile("/".join([*map(re.escape, parts[:at]), "[^/]+", *map(re.escape, parts[at:])]))
        if members := list(filter(pattern.fullmatch, names)):
            return members
    members = [name for name in names if name.endswith(ending)]
    # Nor are two groups such as "train" and "test".
    return members if len(members) == 1 or len(members) >= MIN_SNAPSHOTS else []


def _patterns(names: list[str]) -> list[str]:
    """The names, with one pattern for those that differ only in their numbers."""
    starred = [re.sub(r"\d+", "*", name) for name in names]
    counts = Counter(starred)
    pairs = zip(names, starred, strict=True)
    return list(dict.fromkeys(pattern if counts[pattern] >= MIN_SNAPSHOTS else name for name, pattern in pairs))
