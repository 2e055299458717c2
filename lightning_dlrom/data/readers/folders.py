"""Which files of a folder, or of a pattern, are the cases."""

# Paths are plain text here, since making a Path takes a tenth as long as reading a small file.
# ruff: noqa: PTH112, PTH113, PTH118, PTH120

import os
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from lightning_dlrom.data.readers.case_names import common_start, in_order
from lightning_dlrom.data.readers.source import some
from lightning_dlrom.errors import InputError
from lightning_dlrom.storage.inputs import entries_of, files_within

# For each kind of index file, the kinds of the files that hold its arrays.
PARTS = {
    ".pvd": (".pvtu", ".vtu", ".vtm", ".vtp"),
    ".vtm": (".vtu", ".vtp"),
    ".pvtu": (".vtu",),
    **dict.fromkeys((".xdmf", ".xmf"), (".h5",)),
}


@dataclass(frozen=True)
class Kinds:
    """The endings of the files that can be read.

    Attributes:
        known: All of them.
        meshes: Those of files that hold a mesh. Beside these, any other is taken for a log or a table of parameters.
    """

    known: Collection[str]
    meshes: Collection[str]


@dataclass(frozen=True)
class Cases:
    """The files of the cases, in the order of the numbers in their names.

    Attributes:
        root: The folder that holds them all.
        names: Their paths within it.
        notes: What else was found and left out.
    """

    root: str
    names: list[str]
    notes: tuple[str, ...]


def find_cases(place: str, kinds: Kinds) -> Cases:
    """The files that a folder holds or a pattern matches, or one file from each of the folders that it does."""
    is_folder = os.path.isdir(place)
    entries = entries_of(place)
    if os.path.isfile(os.path.join(place, "set.h5")):
        raise InputError(f"{place} is a set that `generate` made. Give it as --data.snapshots.")
    files = [entry for entry in entries if _suffix(entry) in kinds.known]
    others = [entry for entry in entries if _suffix(entry) not in kinds.known]
    in_folders = [found for folder in sorted(filter(os.path.isdir, others)) if (found := _all_within(folder, kinds))]
    n_meshes = sum(_suffix(file) in kinds.meshes for file in files)
    if n_meshes < 2 and len(in_folders) > max(len(files), 1):
        chosen, left_out = [_the_file_of_a_case(place, found, kinds) for found in in_folders], files
        left_out += sorted({file for found in in_folders for file in _whole(found)} - set(chosen))
    elif files or in_folders:
        chosen, left_out = _of_one_kind(place, files or in_folders[0], kinds, drop_unnumbered=is_folder)
    elif entries:
        raise InputError(
            f"{place} has no file that can be read: {some(sorted(entries))}. See the manual for the kinds."
        )
    else:
        raise InputError(f"{place} {'is empty' if is_folder else 'matches no file'}. Check the path.")
    start = common_start(chosen).rfind(os.sep) + 1
    notes = (f"files left out: {some(sorted(map(os.path.basename, left_out)))}",) if left_out else ()
    return Cases(chosen[0][:start], in_order([file[start:] for file in chosen]), notes)


def _suffix(file: str) -> str:
    return file[file.rfind(".") :].lower()


def _all_within(folder: str, kinds: Kinds) -> list[str]:
    return sorted(file for file in files_within(folder) if _suffix(file) in kinds.known)


def _by_kind(files: list[str]) -> dict[str, list[str]]:
    by_kind = defaultdict(list)
    for file in files:
        by_kind[_suffix(file)].append(file)
    return by_kind


def _without_parts(by_kind: dict[str, list[str]]) -> dict[str, list[str]]:
    parts = {part for kind in by_kind for part in PARTS.get(kind, ())}
    return {kind: files for kind, files in by_kind.items() if kind not in parts}


def _whole(files: list[str]) -> list[str]:
    """The files that are no parts of the others."""
    return [file for found in _without_parts(_by_kind(files)).values() for file in found]


def _of_one_kind(place: str, files: list[str], kinds: Kinds, drop_unnumbered: bool) -> tuple[list[str], list[str]]:
    """The files that are cases, and the others."""
    by_kind = _by_kind(files)
    # One .pvd beside the files that it lists adds nothing, while their names may be needed for pairing.
    if len(by_kind.get(".pvd", ())) == 1 and any(len(by_kind.get(part, ())) > 1 for part in PARTS[".pvd"]):
        del by_kind[".pvd"]
    # One mesh.xdmf does not make parts of many .h5 files.
    several = _without_parts({kind: found for kind, found in by_kind.items() if len(found) > 1})
    by_kind = {**_without_parts(by_kind), **several}
    most = max(map(len, by_kind.values()))
    # A table or two may lie among the cases.
    rivals = [kind for kind, found in by_kind.items() if 2 * len(found) > most]
    rivals = [kind for kind in rivals if kind in kinds.meshes] or rivals
    if len(rivals) > 1:
        raise InputError(
            f"{place} holds files of several kinds ({', '.join(sorted(rivals))}). Name the cases with a pattern, such "
            f"as '{os.path.join(os.path.dirname(by_kind[rivals[0]][0]), '*' + rivals[0])}'."
        )
    chosen = by_kind[rivals[0]]
    if drop_unnumbered:
        numbered = [file for file in chosen if re.search(r"\d[^/\\]*\.\w+$", file)]
        chosen = numbered if len(numbered) > max(2, 0.75 * len(chosen)) else chosen
    return chosen, sorted({file for found in by_kind.values() for file in found} - set(chosen))


def _the_file_of_a_case(place: str, files: list[str], kinds: Kinds) -> str:
    files = _whole(files)
    files = [file for file in files if _suffix(file) in kinds.meshes] or files
    if len(files) > 1:
        folder = os.path.commonpath(files)
        names = in_order([os.path.relpath(file, folder) for file in files])
        # OpenFOAM's case7_100.vtm starts with the name of its case.
        own = next((part for part in Path(folder).parts if names[-1].startswith(f"{part}_")), None)
        last = names[-1] if own is None else "*" + names[-1].removeprefix(own)
        example = os.path.join(place, *["*"] * os.path.isdir(place), "**", last)
        raise InputError(
            f"The case {folder} holds {len(files)} files that could be meant: {some(names)}. Name one of each case "
            f"with a pattern, such as '{example}'."
        )
    return files[0]
