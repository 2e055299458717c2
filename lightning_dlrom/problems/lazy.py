"""Firedrake's namespace without importing it, and a way to read a form where it is absent."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from lightning_dlrom.errors import SolverError

INSTALL = (
    "Install it with `scripts/install-firedrake` in a clone of lightning_dlrom, and run with `.firedrake/bin/python`"
)


def has_firedrake() -> bool:
    """Whether Firedrake is installed. It is not imported."""
    return find_spec("firedrake") is not None


class Expression:
    """Stands for any object, and keeps the text of whatever is done to it.

    >>> x = Expression("x")
    >>> 2 * x.sin(1, k=x) - x[0]
    ((2 * x.sin(1, k=x)) - x[0])
    """

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text

    def __getattr__(self, name: str) -> "Expression":
        if name.startswith("__"):
            raise AttributeError(name)
        return Expression(f"{self}.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_text":
            raise TypeError("an assignment cannot be recorded")
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> "Expression":
        listed = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        # Calls are kept even if their result is dropped: they may change a mesh or a function.
        fd.calls += 1
        return Expression(f"{self}({', '.join(listed)})")

    def __getitem__(self, index: Any) -> "Expression":
        return Expression(f"{self}[{index!r}]")

    def __neg__(self) -> "Expression":
        return Expression(f"(-{self})")

    def __abs__(self) -> "Expression":
        return Expression(f"abs({self})")

    def __bool__(self) -> bool:
        raise TypeError("a branch cannot be recorded")

    __iter__ = None


def _record(name: str, symbol: str) -> None:
    setattr(Expression, f"__{name}__", lambda self, other: Expression(f"({self} {symbol} {other!r})"))
    setattr(Expression, f"__r{name}__", lambda self, other: Expression(f"({other!r} {symbol} {self})"))


for _name, _symbol in {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "pow": "**"}.items():
    _record(_name, _symbol)


class _Firedrake:
    """`fd.name` is `firedrake.name`, imported on first use."""

    calls = 0
    _recording = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if self._recording:
            return Expression(f"fd.{name}")
        if not has_firedrake():
            raise SolverError(f"Firedrake is not installed. {INSTALL}.")
        return getattr(import_module("firedrake"), name)

    def __reduce__(self) -> str:
        return "fd"

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Within this, `fd.name` is an `Expression`, and `calls` counts the calls made."""
        self._recording, self.calls = True, 0
        try:
            yield
        finally:
            self._recording = False


fd: Any = _Firedrake()
