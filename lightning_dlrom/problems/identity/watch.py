"""Which files a solver reads, and whether it does what no hash can follow, as Python's audit events tell."""

import glob
import hashlib
import os
import re
import shlex
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any, ClassVar, TypedDict

from lightning_dlrom.problems.identity.code import FRAMEWORKS, UserCode, digest, source_digest
from lightning_dlrom.problems.identity.fingerprint import Fingerprint

# What a file's entry may hold in place of a hash of its content.
MISSING = "missing"
OWN = "written by the solver"
EDITED = "edited during the solves"

_PROGRAM = "an outside program"
_BLIND_SPOTS = {
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn", "os.fork"), _PROGRAM),
    "ctypes.dlopen": "a compiled library",
    "socket.connect": "a server",
    "sqlite3.connect": "a database",
}
_EVENTS = {"open", "exec", "os.rename", "os.listdir", "os.scandir", *_BLIND_SPOTS}
# What they open is code, or is opened for this library's own ends.
_MACHINERY = ("importlib.metadata", "linecache", "lightning_dlrom.problems.worker", "lightning_dlrom.problems.identity")
_IMPORTER = ("importlib._bootstrap", "_frozen_importlib")
# They open files in C, where there are no audit events.
_C_READERS = {"h5py", "netCDF4", "tables", "xarray", "gmsh", "pyarrow", "polars", "vtk", "pyvista"}
_C_FORMATS = (".h5", ".hdf5", ".nc", ".mat", ".msh", ".geo", ".xdmf", ".e", ".exo", ".cgns", ".vtu", ".parquet")
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/", "/etc/", "/bin/", "/lib/", "/usr/bin/", "/usr/lib/", "/usr/share/")
_FILE_NAME = re.compile(r"[^\s*?]*\.[A-Za-z]\w{0,6}")
_LONGEST_PATH = 4096


class Observation(TypedDict):
    """What a worker has seen since it last told.

    Attributes:
        files: The hash of each file or folder that was read or named, or one of the three states above. Also
            that of each environment variable, as $NAME.
        roots: The working folder and that of the recipe, by which the files are found if the project moves.
        blind_spots: What the solver used that no hash covers.
        surroundings: As in `Fingerprint`.
    """

    files: dict[str, str]
    roots: list[str]
    blind_spots: list[str]
    surroundings: str


def content_digest(path: str) -> str:
    """A hash of a file's content, or of the names of the files in a folder, or of the variable $NAME."""
    if path.startswith("$"):
        return digest(os.environ.get(path[1:]))
    try:
        if Path(path).is_dir():
            return digest(sorted(entry.name for entry in Path(path).iterdir() if entry.is_file()))
        if not Path(path).is_file():
            return MISSING
        if path.endswith(".py"):
            return source_digest(Path(path).read_bytes())
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except (OSError, ValueError):
        return MISSING


def changed_files(observations: list[Observation], roots: list[str]) -> list[str]:
    """The files that a solver was seen to read, and that now hold something else.

    Args:
        observations: All that was seen of that solver.
        roots: Those of the present run. If the project was copied, both copies of a file must be as they were.
    """
    own = {name for seen in observations for name, state in seen["files"].items() if state == OWN}
    now, changed = lru_cache(maxsize=None)(content_digest), set()
    for seen in observations:
        for name in seen["files"].keys() - own:
            present = {now(place) for place in places_of(name, seen["roots"], roots)} - {MISSING}
            if (present or {MISSING}) != {seen["files"][name]}:
                changed.add(name)
    return sorted(changed)


def places_of(name: str, old_roots: list[str], new_roots: list[str]) -> set[str]:
    """Where a file may be now: where it was, or at the same place in a project that has moved."""
    moves = [(old, new) for old, new in zip(old_roots, new_roots, strict=True) if old and new and old != new]
    if not Path(name).is_absolute():
        return {name}
    return {name, *(os.path.normpath(Path(new, os.path.relpath(name, old))) for old, new in moves)}


def _stamp(path: str) -> tuple[int, int] | None:
    """A file's size and the time of its last change."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_ctime_ns


class Watch:
    """Follows what the user's code does to files in this process."""

    _active: ClassVar[list["Watch"]] = []
    _is_hooked: ClassVar[bool] = False

    def __init__(self, user: UserCode) -> None:
        self._user, self._start, self._thread = user, time.time_ns(), threading.current_thread()
        self._roots, self._surroundings = [str(Path.cwd()), ""], ""
        self._tracked: dict[str, tuple[set[str], tuple[int, int] | None]] = {}  # Names and stamp, by absolute path.
        self._digests: dict[str, str] = {}
        self._variables: dict[str, str] = {}  # By the path that their value would name.
        self._read: set[str] = set()
        self._own: set[str] = set()
        self._blind_spots: set[str] = set()
        self._news: dict[str, str] = {}
        self._has_news = False
        if not Watch._is_hooked:  # A hook cannot be removed, so all watches share one.
            Watch._is_hooked = True
            sys.addaudithook(_hook)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Within this, events are followed."""
        self._active.append(self)
        try:
            yield
        finally:
            self._active.remove(self)

    def expect(self, found: Fingerprint) -> None:
        """Track the files that the solver's strings name, since C libraries open them unseen."""
        self._roots[1], self._surroundings, self._has_news = found.folder, found.surroundings, True
        self._blind_spots |= {f"a {kind}" for kind in found.unknown}
        self._news.update({f"${name}": content_digest(f"${name}") for name in found.variables})
        self._variables = {str(Path(os.environ[name]).absolute()): name for name in found.variables & {*os.environ}}
        named = set(_named_files(found, [root for root in self._roots if root]))
        for path in sorted(named):
            self._track(path)
        if not any(_stamp(path) for path in named):
            self._blind_spots |= _C_READERS & found.packages

    def news(self, look_again: bool = False) -> list[Observation]:
        """What was seen since the last call: one observation, or none.

        Args:
            look_again: Also find the changes that no event told of. It costs a look at each file.
        """
        if look_again:
            self._find_unseen_writes()
        if not self._has_news:
            return []
        files, self._news, self._has_news = self._news, {}, False
        blind_spots = sorted(self._blind_spots)
        return [Observation(files=files, roots=self._roots, blind_spots=blind_spots, surroundings=self._surroundings)]

    def hear(self, event: str, args: tuple[Any, ...], frame: FrameType | None) -> None:
        """Take note of an audit event, if the user's code is behind it."""
        # A worker that is a thread shares this hook with the main program.
        is_bystander = threading.current_thread() is threading.main_thread() is not self._thread
        if is_bystander or not self._comes_from_user(frame, _MACHINERY if event == "exec" else _MACHINERY + _IMPORTER):
            return
        if event == "exec":
            # Code that the fingerprint did not reach, loaded by a path or a computed name, counts as a whole file.
            if self._surroundings and Path(file := getattr(args[0], "co_filename", "")).is_file():
                self._track(str(Path(file).absolute()))
        elif event in _BLIND_SPOTS:
            self._note_blind_spot(_BLIND_SPOTS[event])
            for path in _files_among(event, args):
                self._track(path)
        elif event == "os.rename":
            self._note_write(args[1])
        elif event == "open" and _only_writes(args[2]):
            self._note_write(args[0])
        elif not isinstance(args[0], int):
            self._note_read(os.fsdecode(args[0] or "."), may_write=event == "open" and bool(args[2] & os.O_RDWR))

    def _comes_from_user(self, frame: FrameType | None, ignored: tuple[str, ...]) -> bool:
        """Whether the calls lead back to the user's code, without passing a framework or an ignored module."""
        while frame is not None:
            module = str(frame.f_globals.get("__name__"))
            if module.startswith(ignored) or module.partition(".")[0] in FRAMEWORKS:
                return False
            if self._user.has_file(frame.f_code.co_filename):
                return True
            frame = frame.f_back
        return False

    def _note_blind_spot(self, name: str) -> None:
        self._has_news |= name not in self._blind_spots
        self._blind_spots.add(name)

    def _note_write(self, name: Any) -> None:
        if not isinstance(name, int):
            path = os.path.abspath(os.fsdecode(name))  # noqa: PTH100 (links are followed when the file is hashed)
            self._own.add(path)
            self._own.add(str(Path(path).parent))
            self._retire(path, OWN)
            if path in self._variables:  # It only says where a log goes.
                self._news[f"${self._variables.pop(path)}"], self._has_news = OWN, True

    def _note_read(self, name: str, may_write: bool) -> None:
        path = os.path.abspath(name)  # noqa: PTH100
        if path in self._own or path.startswith(_SYSTEM_FOLDERS) or not self._user.has_file(path):
            return
        is_recent = (_stamp(path) or (0, 0))[1] >= self._start
        if is_recent and _PROGRAM in self._blind_spots:  # The program's answer.
            self._note_write(path)
            return
        if not may_write:
            self._read.add(path)
        # A relative name means another file in another working folder.
        self._track(path, name if str(Path.cwd()) == self._roots[0] else path)

    def _track(self, path: str, name: str | None = None) -> None:
        if path not in self._own and not path.startswith(_SYSTEM_FOLDERS) and self._user.has_file(path):
            names = self._tracked.setdefault(path, (set(), _stamp(path)))[0]
            if (name := name or path) not in names:
                names.add(name)
                if path not in self._digests:
                    self._digests[path] = content_digest(path)
                self._news[name], self._has_news = self._digests[path], True

    def _retire(self, path: str, state: str) -> None:
        for name in self._tracked.pop(path, ((), None))[0]:
            self._news[name], self._has_news = state, True

    def _find_unseen_writes(self) -> None:
        for path, (names, stamp) in list(self._tracked.items()):
            if (now := _stamp(path)) == stamp:
                continue
            if content_digest(path) == self._digests[path]:
                self._tracked[path] = names, now
            elif path in self._read and stamp and Path(path).is_file() and _PROGRAM not in self._blind_spots:
                self._retire(path, EDITED)  # Python's writes are all heard, and nothing else was running.
            else:
                self._own.add(path)
                self._retire(path, OWN)
                if stamp and now and path not in self._read:  # It may have been the user after all.
                    self._note_blind_spot(f"the changing file {Path(path).name}")


def _hook(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS and Watch._active:
        with suppress(OSError, ValueError):  # A bad path is for the solver's own call to report.
            Watch._active[-1].hear(event, args, sys._getframe().f_back)


def _only_writes(flags: int) -> bool:
    return bool(flags & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC))


def _files_among(event: str, args: tuple[Any, ...]) -> Iterator[str]:
    """The files that a command line, or the name of a library or a database, points to."""
    words = [word for arg in args[:2] for word in (arg if isinstance(arg, list | tuple) else [arg])]
    folder = args[2] if event == "subprocess.Popen" and args[2] is not None else "."
    for word in words:
        with suppress(TypeError, ValueError, OSError):
            for piece in (text := os.fsdecode(word), *shlex.split(text[:_LONGEST_PATH])):
                path = Path(os.fsdecode(folder), piece).absolute()
                if not path.exists() and word is words[0]:
                    path = Path(shutil.which(piece) or path).absolute()
                if path.is_file() and not path.samefile(sys.executable):
                    yield os.path.normpath(path)


def _named_files(found: Fingerprint, roots: list[str]) -> Iterator[str]:
    """The files that a solver's strings name: alone, within a folder that another names, or end to end."""
    texts = [text for text in found.texts if 0 < len(text) < _LONGEST_PATH and "\0" not in text and "\n" not in text]
    names = [text for text in texts if "/" in text or _FILE_NAME.fullmatch(text)]
    folders = {os.path.normpath(Path(root, text)) for root in roots for text in ("", *texts)}
    folders = set(filter(os.path.isdir, folders))
    stems = (*texts, *map(str, found.numbers))
    for name in names:
        if name.endswith((".py", ".log")):  # Code is hashed as code, and nobody's solution depends on a log.
            continue
        places = {os.path.normpath(Path(folder, name.removeprefix(lead))) for folder in folders for lead in ("", "/")}
        files = set(filter(os.path.isfile, places))
        if not files and _FILE_NAME.fullmatch(name):
            yield from places  # The solver may look whether it exists.
        if not files and name.endswith(_C_FORMATS):
            # It may be the end of a name that is put together, as in f"mesh_{n}.msh".
            ends = (path for folder in folders for path in Path(folder).glob(f"*{glob.escape(Path(name).name)}"))
            files = {str(path) for path in ends if path.name.removesuffix(name).endswith(stems) and path.is_file()}
        yield from files
