"""Which code is the user's, and what a piece of it does, apart from comments, layout and location."""

import ast
import dis
import hashlib
import site
import sys
import sysconfig
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from importlib.util import find_spec
from inspect import CO_VARARGS, CO_VARKEYWORDS
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

LIBRARY = "lightning_dlrom"
# The methods of a problem that no solve calls.
BYSTANDERS = ("derived", "quantities", "symmetries")
# They count as installed even where they run from a checkout. They call compilers and read caches of their own,
# which follow from the code that they are given.
FRAMEWORKS = (
    "firedrake",
    "pyop2",
    "tsfc",
    "ufl",
    "finat",
    "FIAT",
    "gem",
    "loopy",
    "petsc4py",
    "petsctools",
    "mpi4py",
    "numba",
)

_PADDING = ("NOP", "EXTENDED_ARG", "RESUME", "NOT_TAKEN")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_REFLECTIVE_FUNCTIONS = ("getattr", "vars", "globals", "eval", "exec", "attrgetter", "methodcaller", "asdict")
_REFLECTIVE_ATTRIBUTES = ("__dict__", "attrgetter", "methodcaller", "asdict")
_ADD_IN_PLACE = 13  # CPython's NB_INPLACE_ADD.
_INSTALLED = tuple(
    f"{folder}/"
    for folder in (
        *(sysconfig.get_path(kind) for kind in ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        Path(__file__).parents[2],
    )
)


def digest(*parts: object) -> str:
    """A short hash of plain values."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class UserCode:
    """Tells the user's code from that of Python, installed packages and this library.

    Attributes:
        folders: Packages and modules that define the problem. They are the user's even if they are installed.
    """

    folders: tuple[str, ...]

    @classmethod
    def of(cls, problem_class: type) -> "UserCode":
        """The user's code, for a problem of this class."""
        ours = [kind for kind in problem_class.__mro__ if kind.__module__.partition(".")[0] == LIBRARY]
        names = {kind.__module__.partition(".")[0] for kind in problem_class.__mro__ if issubclass(kind, ours[-1])}
        modules = [vars(sys.modules[name]) for name in sorted(names - {LIBRARY}) if name in sys.modules]
        # Under `python -m package.recipe`, the module is called __main__.
        modules += [vars(sys.modules[name.partition(".")[0]]) for m in modules if (name := m.get("__package__"))]
        packages = [f"{folder}/" for module in modules for folder in module.get("__path__", ())]
        return cls((*packages, *(module["__file__"] for module in modules if module.get("__file__"))))

    def has_file(self, file: str) -> bool:
        """Whether code that was compiled from this file, or from text of this name, is the user's."""
        return file.startswith(self.folders) or not _is_installed(file)

    def has_module(self, module: ModuleType | None) -> bool:
        """Whether a module is the user's."""
        content = getattr(module, "__dict__", {})
        if str(content.get("__name__")).partition(".")[0] in FRAMEWORKS:
            return False
        places = [content["__file__"]] if content.get("__file__") else [f"{p}/" for p in content.get("__path__", ())]
        return any(self.has_file(place) for place in places)

    def has_package(self, name: str) -> bool:
        """Whether the top-level package of a dotted name is the user's. It is not imported."""
        top = name.partition(".")[0]
        if top in sys.modules:
            return self.has_module(sys.modules[top])
        spec = find_spec(top) if top and top not in FRAMEWORKS else None
        if spec is None:
            return False
        places = [spec.origin] if spec.has_location else [f"{p}/" for p in spec.submodule_search_locations or ()]
        return any(self.has_file(str(place)) for place in places)

    def has_class(self, kind: type) -> bool:
        """Whether a class is the user's. In a worker, the user's `__main__` has no module."""
        name = kind.__module__
        return name == "__main__" or (self.has_module(sys.modules[name]) if name in sys.modules else "." not in name)


@cache
def _is_installed(file: str) -> bool:
    return file.startswith((*_INSTALLED, "<frozen")) or "/site-packages/" in file or "/dist-packages/" in file


def functions_of(member: Any) -> list[FunctionType]:
    """The functions behind a method, a property or a decorated function; none for a plain value."""
    if isinstance(member, property):
        return [function for part in (member.fget, member.fset) for function in functions_of(part)]
    if isinstance(member, cached_property):
        return functions_of(member.func)
    if isinstance(member, classmethod | staticmethod):
        return functions_of(member.__func__)
    if callable(member) and "__wrapped__" in getattr(member, "__dict__", ()):
        return functions_of(member.__wrapped__)
    return [member] if isinstance(member, FunctionType) else []


@dataclass
class Names:
    """What some code names.

    Attributes:
        globals: The globals that it reads.
        attributes: The attributes that it reads.
        tallied: The globals and attributes that it adds or appends to.
        written: The attributes that it assigns or puts items in.
        given: Those that it assigns something other than None, 0 or an empty container.
        texts: Its string constants.
        imports: The module and the names of each of its import statements.
        reflects: Whether it may reach members whose names it does not spell out, as `getattr(self, name)` does.
    """

    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    tallied: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    given: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)
    imports: set[tuple[str, tuple[str, ...]]] = field(default_factory=set)
    reflects: bool = False

    def add(self, other: "Names") -> None:
        """Take in what other code names."""
        for kind, names in vars(other).items():
            setattr(self, kind, getattr(self, kind) | names)


def read(code: CodeType) -> tuple[str, Names]:
    """Read a function's bytecode, which is what runs even if its file has since been edited or never existed.

    >>> first, second = (read(f.__code__) for f in (lambda x: [2 * a for a in x], lambda x: [2 * b for b in x]))
    >>> first == second
    True

    Returns:
        A hash of its instructions, free of line numbers, docstrings and the names of local variables; and what it
        names. Both take in the functions inside it.
    """
    names = Names()
    return digest(_steps(code, names)), names


def _steps(code: CodeType, names: Names) -> list[Any]:
    bytecode = dis.Bytecode(code)
    instructions = [one for one in bytecode if one.opname not in _PADDING]
    position = partial(bisect_left, [one.offset for one in instructions])
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    steps: list[Any] = [arguments, code.co_kwonlyargcount, code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)]
    for at, one in enumerate(instructions):
        if one.opcode in dis.hasconst:
            operand = _constant(code.co_consts[one.arg or 0], names)
        elif one.opcode in dis.hasjrel:
            operand = position(one.argval)
        else:
            operand = one.argval if one.opcode in dis.hasname else one.arg
        steps.append((one.opname, operand))
        _note_names(instructions, at, names)
    handlers = bytecode.exception_entries  # type: ignore[attr-defined]
    return [*steps, [(position(entry.start), position(entry.end), position(entry.target)) for entry in handlers]]


def _constant(value: Any, names: Names) -> Any:
    if isinstance(value, CodeType):
        return _steps(value, names)
    if isinstance(value, tuple):
        return [_constant(item, names) for item in value]
    if isinstance(value, frozenset):
        return "set", sorted(repr(_constant(item, names)) for item in value)
    if isinstance(value, str):
        names.texts.add(value)
    return repr(value)


def _note_names(instructions: list[dis.Instruction], at: int, names: Names) -> None:
    one, before, after = instructions[at], instructions[at - 1], instructions[at + 1 : at + 5]
    if one.opname in (*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS) and _is_tally(before, one, after):
        names.tallied.add(one.argval)
    elif one.opname in _GLOBAL_LOADS:
        names.globals.add(one.argval)
        names.reflects |= one.argval in _REFLECTIVE_FUNCTIONS and not _spells_out_the_name(after)
    elif one.opname in _ATTRIBUTE_LOADS:
        names.attributes.add(one.argval)
        names.reflects |= one.argval in _REFLECTIVE_ATTRIBUTES
        if "STORE_SUBSCR" in [step.opname for step in after[1:2]]:
            names.written.add(one.argval)
    elif one.opname == "STORE_ATTR":
        names.written.add(one.argval)
        value = instructions[at - 2]
        is_blank = value.opname.startswith(("LOAD_CONST", "LOAD_SMALL_INT", "BUILD_")) and not value.argval
        if not is_blank or before.is_jump_target:  # The latter as in `self.k = k if k else None`.
            names.given.add(one.argval)
    elif one.opname == "IMPORT_NAME":
        names.imports.add(("." * instructions[at - 2].argval + one.argval, before.argval or ()))


def _is_tally(before: dis.Instruction, load: dis.Instruction, after: list[dis.Instruction]) -> bool:
    """Whether a name is loaded only to be added to, as in `self.n += 1`, `N += 1`, `N[0] += 1` or `N.append(x)`."""
    following = [(step.opname, step.argval) for step in after]
    return (
        (load.opname == "LOAD_ATTR" and (before.opname, before.arg) == ("COPY", 1))
        or (following[1:2] == [("BINARY_OP", _ADD_IN_PLACE)] and following[2:3] == [("STORE_GLOBAL", load.argval)])
        or following[1:3] == [("COPY", 2), ("COPY", 2)]
        or following[:1] in ([("LOAD_METHOD", "append")], [("LOAD_ATTR", "append")])
    )


def _spells_out_the_name(after: list[dis.Instruction]) -> bool:
    """Whether these instructions complete `getattr(x, "name")` or `getattr(x, "name", default)`."""
    calls = [(at, step.arg) for at, step in enumerate(after) if step.opname in ("PRECALL", "CALL")]
    return calls[:1] in ([(2, 2)], [(3, 3)]) and after[1].opname == "LOAD_CONST"


def source_digest(source: bytes) -> str:
    """A hash of a whole Python file, without its comments, docstrings, layout and `BYSTANDERS`."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return digest(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_idle(statement)]
    return digest(ast.dump(tree))


def _is_idle(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or (isinstance(statement, ast.FunctionDef) and statement.name in BYSTANDERS)
