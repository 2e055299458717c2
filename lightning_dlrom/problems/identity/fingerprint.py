"""Hashes of the code and values that a problem's solver can reach, each under the name that the user gave it.

The walk starts from the problem's attributes and from the methods that the library calls. From a function it goes on
to the globals that it names, and to the members of problems and of the user's modules that it names.
"""

import os
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CellType, FunctionType, ModuleType
from typing import Any

from lightning_dlrom.problems.base import Problem
from lightning_dlrom.problems.identity.code import BYSTANDERS, LIBRARY, Names, UserCode, digest, functions_of, read
from lightning_dlrom.problems.identity.values import ValueHasher

_CONSTRUCTORS = {"__init__", "__post_init__"}
# What counts or lists a solver's calls.
_TALLIES = (int, float, list, dict, deque)
# Environment variables that say where and in which job a solve runs, and so differ between runs of one solver.
_INCIDENTAL = re.compile(
    r"(SLURM|PBS|LSB|OMPI|PMIX?)_.*|.*(TMP|SCRATCH|_NUM_THREADS).*|(LD_LIBRARY_)?PATH|TEMP|HOME|USER|PWD|_"
)


@dataclass
class Fingerprint:
    """What can be known of a solver before it runs.

    Attributes:
        parts: A hash for each name. That of a function ends in "()".
        surroundings: A hash of what seldom changes a solve: installed packages, and a job's environment variables.
        variables: The other environment variables that the code may read.
        texts: All strings and paths among the parts. Some may name files.
        numbers: All integers among the values, which may be pieces of file names.
        modules: The user's modules that the parts cover.
        packages: The installed packages that are used.
        unknown: The kinds of object that could not be hashed.
        folder: Where the problem's file lies.
    """

    parts: dict[str, str]
    surroundings: str
    variables: set[str]
    texts: set[str]
    numbers: set[int]
    modules: set[str]
    packages: set[str]
    unknown: set[str]
    folder: str


def fingerprint(problem: Problem, user: UserCode) -> Fingerprint:
    """Hash what a problem's solves depend on.

    Args:
        problem: As a worker gets it, before any solve.
        user: Tells which code is followed.

    Returns:
        The same parts in every process, wherever the recipe lies, and whether it is imported or runs as `__main__`.
    """
    walk = _Walk(problem, user)
    walk.finish()
    reads_environment = {"environ", "getenv"} & {*walk.reached.attributes, *walk.reached.globals}
    names = {text for text in walk.texts if reads_environment and text.isidentifier()}
    variables = {name for name in names if not _INCIDENTAL.fullmatch(name)}
    incidental = [(name, os.environ.get(name)) for name in sorted(names - variables)]
    versions = [(package, _version(package)) for package in sorted(walk.packages | {LIBRARY})]
    return Fingerprint(
        walk.parts,
        digest(versions, incidental),
        variables,
        walk.texts,
        walk.numbers,
        walk.modules,
        walk.packages,
        walk.unknown,
        walk.folder,
    )


@dataclass
class _Namespace:
    """A problem's class or one of the user's modules. Only those of its members count that some code names.

    Attributes:
        members: All definitions of each. A class may have several, which `super()` reaches.
        hooks: Those that library code may use, and so count in any case.
        prefix: Of their labels.
        file: That of a module.
    """

    members: dict[str, list[Any]]
    hooks: set[str] = field(default_factory=set)
    prefix: str = ""
    file: str | None = None


class _Walk(ValueHasher):
    """One walk from a problem to all that it can reach.

    Attributes:
        parts: The hash of each labelled value.
        reached: What all the code so far names.
        modules: The user's modules that it has entered.
    """

    def __init__(self, problem: Problem, user: UserCode) -> None:
        super().__init__(user)
        kind = type(problem)
        self.parts = {"the base class": digest([base.__name__ for base in kind.__mro__ if not user.has_class(base)])}
        self.reached, self.modules = Names(), set[str]()
        self._problem, self._own, self._own_hooks = problem, self._members(kind), self._hooks(kind)
        self._namespaces = {id(kind): _Namespace(self._own, self._own_hooks)}
        self._labels: dict[tuple[int, str], str] = {}
        self._waiting: deque[tuple[str, list[Any], str | None]] = deque()
        self.hashes[id(problem)] = problem, "self"
        files = [f.__globals__.get("__file__") for member in self._own for f in self._functions(member)]
        self.folder = next((str(Path(file).absolute().parent) for file in files if file), "")

    def finish(self) -> None:
        """Follow names until no new ones turn up. Attributes come last, since the code decides which count."""
        while self._waiting or self._queue_members() or self._queue_attributes():
            label, definitions, self.file = self._waiting.popleft()
            self.parts[label] = self.hash(definitions)

    def _refer(self, home: object, name: str, definitions: list[Any], file: str | None, prefix: str = "") -> str:
        """The label of a named value, which is hashed later as a part of its own."""
        if (id(home), name) not in self._labels:
            label = f"{prefix}{name}{'()' if functions_of(definitions[0]) else ''}"
            while label in self._labels.values():
                label = f"another {label}"
            self._labels[id(home), name] = label
            self._waiting.append((label, definitions, file))
        return self._labels[id(home), name]

    def _is_read(self, name: str, value: Any) -> bool:
        """Whether the code so far may read the member of this name."""
        if name in self.reached.attributes or name in self.texts:
            return True
        if name in self.reached.tallied and not isinstance(value, _TALLIES):
            return True
        return self.reached.reflects and name not in ("law", *BYSTANDERS) and not name.startswith("__")

    def _queue_members(self) -> bool:
        for space in list(self._namespaces.values()):
            for name in sorted(space.members):
                if name in space.hooks or self._is_read(name, space.members[name][0]):
                    self._refer(space, name, space.members[name], space.file, space.prefix)
        return bool(self._waiting)

    def _queue_attributes(self) -> bool:
        """Queue the problem's attributes, except tallies, memos, and what only `BYSTANDERS` use."""
        spared, memos = self._named_from(set(BYSTANDERS)) | self.reached.tallied, self._memos()
        for name, value in sorted(_state(self._problem).items()):
            if name in memos:
                if not (value is None or (isinstance(value, _TALLIES) and not value)):
                    self.unknown.add(f"value that an earlier call left in self.{name}")
            elif name not in spared - self._own_hooks or self._is_read(name, value):
                self._refer(self._problem, name, [value], None, "self.")
        return bool(self._waiting)

    def _memos(self) -> set[str]:
        """The private or cached attributes that only solves fill in. A call of `solve` by hand leaves them set."""
        constructing = self._named_from(_CONSTRUCTORS)
        others = Names()
        for member in self._own:
            if member in constructing or member not in self.reached.attributes | self._own_hooks:
                for function in self._functions(member):
                    others.add(read(function.__code__)[1])
        private = {name for name in self.reached.written if name.startswith("_")}
        cached = {name for name, found in self._own.items() if isinstance(found[0], cached_property)}
        return (private - others.given - others.attributes - others.tallied) | (cached - others.written)

    def _members(self, kind: type) -> dict[str, list[Any]]:
        """All definitions of each member in the user's own classes, without what Python adds for itself."""
        members: dict[str, list[Any]] = {}
        for base in filter(self.user.has_class, kind.__mro__):
            for name, member in vars(base).items():
                is_bookkeeping = name.startswith(("_abc_", "__")) and not functions_of(member)
                if not is_bookkeeping and name != "__repr__":
                    members.setdefault(name, []).append(member)
        return members

    def _hooks(self, kind: type) -> set[str]:
        """The members of a problem that library code may use for a solve. The law is told by its numbers instead."""
        bases = [base for base in kind.__mro__ if not self.user.has_class(base) and base is not object]
        declared = {name for base in bases for name in (*vars(base), *getattr(base, "__annotations__", ()))}
        named = {name for name in declared if not name.startswith("__")} - {"law", *BYSTANDERS}
        return named | {"__call__", "__getattr__", "__getitem__"}

    def _functions(self, member: str) -> list[FunctionType]:
        return [function for definition in self._own.get(member, ()) for function in functions_of(definition)]

    def _named_from(self, start: set[str]) -> set[str]:
        """These methods of the problem, and the attributes that they use, directly or through its other methods."""
        names, new = set[str](), start
        while new:
            names |= new
            functions = [function for member in new for function in self._functions(member)]
            new = {name for function in functions for name in read(function.__code__)[1].attributes} - names
        return names

    def of_module(self, module: ModuleType) -> str:
        file = vars(module).get("__file__")
        self.modules.add(module.__name__)
        if file is not None and not file.endswith(".py"):
            self.texts.add(file)
            self.unknown.add("compiled module")
        else:
            members = {name: [value] for name, value in vars(module).items() if not name.startswith("__")}
            self._namespaces[id(module)] = _Namespace(members, file=file)
        return module.__name__

    def of_class(self, kind: type) -> Any:
        if issubclass(kind, Problem):
            if kind in type(self._problem).__mro__:
                return "the problem's class", type(self._problem).__mro__.index(kind)
            self._namespaces[id(kind)] = _Namespace(
                self._members(kind), self._hooks(kind) | _CONSTRUCTORS, f"{kind.__name__}."
            )
            return kind.__name__
        members = self._members(kind)
        if issubclass(kind, Enum):
            members = {name: found for name, found in members.items() if functions_of(found[0])}
            members["values"] = [(one.name, one.value) for one in kind]
        return kind.__name__, self.each(kind.__bases__), [(name, self.hash(members[name])) for name in sorted(members)]

    def of_function(self, function: FunctionType) -> Any:
        code, scope = function.__code__, function.__globals__
        closure = self.each(_content(cell) for cell in function.__closure__ or ())
        if not self.user.has_file(code.co_filename):  # What a library's decorator or factory made.
            return code.co_qualname, closure
        attributes = {name: value for name, value in vars(function).items() if not name.startswith("__")}
        held = self.each((function.__defaults__, function.__kwdefaults__, attributes))

        steps, names = read(code)
        self.reached.add(names)
        self.texts |= names.texts
        self.modules.add(scope.get("__name__", ""))
        used = names.globals | {name for name in names.tallied if not isinstance(scope.get(name, 0), _TALLIES)}
        if names.reflects:
            used |= names.texts
        used = (used & scope.keys()) - {"__name__"}
        labels = [self._refer(scope, name, [scope[name]], scope.get("__file__")) for name in sorted(used)]
        imports = names.imports
        if {"modules", "import_module"} & (names.attributes | names.globals):
            imports = imports | {(text, ()) for text in names.texts}
        for module, members in sorted(imports):
            self._follow_import(module, members, scope.get("__package__"))
        return steps, closure, held, labels

    def _follow_import(self, module: str, members: tuple[str, ...], package: str | None) -> None:
        """Enter a module that a function imports, if it is the user's."""
        try:
            name = resolve_name(module, package)
            if not self.user.has_package(name):
                self.note_package(name)
                return
            __import__(name, fromlist=members)
        except Exception:  # The solves that need it will fail, and those are not stored.
            return
        steps = name.split(".")
        self.each(import_module(".".join(steps[: count + 1])) for count in range(len(steps)))


def _state(problem: Problem) -> dict[str, Any]:
    slots = [name for kind in type(problem).__mro__ for name in vars(kind).get("__slots__", ())]
    return {**vars(problem), **{name: getattr(problem, name) for name in slots if hasattr(problem, name)}}


def _content(cell: CellType) -> Any:
    with suppress(ValueError):  # It is empty.
        return cell.cell_contents
    return None


def _version(package: str) -> object:
    """What changes when a package is upgraded. It is not imported."""
    if package == LIBRARY:
        return digest([file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))])
    with suppress(ImportError, OSError, ValueError):
        if (spec := find_spec(package)) is not None and spec.origin is not None:
            return Path(spec.origin).stat().st_mtime
    return None
