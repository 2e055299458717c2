"""Hashes of Python values that are the same in every process: free of addresses, hash seeds and locations."""

import hashlib
import io
import logging
import os
import random
import sys
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cached_property
from pathlib import Path, PurePath
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import scipy.sparse as sp

from lightning_dlrom.problems.identity.code import FRAMEWORKS, UserCode, digest, source_digest

_PLAIN = (type(None), bool, int, float, complex, range, slice, type(...))
# They hold nothing that a solution depends on.
_INERT = (logging.Logger, logging.Handler, type(threading.Lock()), type(threading.RLock()), tempfile.TemporaryDirectory)
# NumPy seeds an unseeded generator with 128 random bits; a seed that someone typed is far smaller.
_LARGEST_TYPED_SEED = 2**96
# Deeper than users nest their data, and well within Python's recursion limit.
_MAX_DEPTH = 60


class ValueHasher(ABC):
    """Hashes any value. A subclass says what stands for the user's own functions, classes and modules.

    Attributes:
        user: Tells the user's code from installed code, which counts by name alone.
        folder: Where the project lies. Paths within it count by their place in it.
        file: The module that made the present value, if known. Its text stands in for what cannot be hashed.
        texts: All strings and paths met so far.
        numbers: All integers met so far.
        packages: The installed packages met so far.
        unknown: The kinds of object that could not be hashed.
    """

    def __init__(self, user: UserCode) -> None:
        self.user, self.folder = user, ""
        self.file: str | None = None
        self.texts: set[str] = set()
        self.numbers: set[int] = set()
        self.packages: set[str] = set()
        self.unknown: set[str] = set()
        self.hashes: dict[int, tuple[Any, str]] = {}  # Objects are kept alive, so that their ids stay theirs.
        self._depth = 0

    @abstractmethod
    def of_function(self, function: FunctionType) -> Any:
        """Plain values that stand for a function that no installed package offers by name."""

    @abstractmethod
    def of_class(self, kind: type) -> Any:
        """Plain values that stand for one of the user's classes."""

    @abstractmethod
    def of_module(self, module: ModuleType) -> Any:
        """Plain values that stand for one of the user's modules."""

    def hash(self, value: Any) -> str:
        """A short text that differs if the value does."""
        if type(value) is int:
            self.numbers.add(value)
        if type(value) in _PLAIN:
            return repr(value)
        if id(value) not in self.hashes:
            self.hashes[id(value)] = value, "a cycle"
            self._depth += 1
            content = self._of_unknown(value) if self._depth > _MAX_DEPTH else self._of_anything(value)
            self._depth -= 1
            self.hashes[id(value)] = value, digest(content)
        return self.hashes[id(value)][1]

    def each(self, values: Iterable[Any]) -> list[str]:
        """The hash of each value."""
        return [self.hash(value) for value in values]

    def note_package(self, module_name: str) -> str:
        """Record the installed package that a module belongs to, and return its name."""
        package = module_name.partition(".")[0]
        if package not in sys.stdlib_module_names:
            self.packages.add(package)
        return package

    def _of_anything(self, value: Any) -> Any:
        kind = type(value)
        if kind is bytes:
            return hashlib.sha256(value).hexdigest()
        if kind is str or isinstance(value, PurePath):
            return kind is str, self._of_text(str(value))
        if kind in (list, tuple):
            return kind.__name__, self.each(value)
        if kind in (dict, MappingProxyType):
            return "dict", self.each(value), self.each(value.values())
        if isinstance(value, set | frozenset):
            # Functions are met in the order of their names, so that the labels of what they use stay the same.
            return "set", sorted(self.each(sorted(value, key=lambda item: getattr(item, "__name__", ""))))
        if isinstance(value, Enum):
            return self.hash(kind), value.name, self.hash(value.value)
        return self._of_code(value) or self._of_array(value) or self._of_instance(value)

    def _of_text(self, text: str) -> str:
        self.texts.add(text)
        if _is_scratch_folder(text):
            return "a scratch folder"
        is_in_project = self.folder and f"{text}/".startswith(f"{self.folder}/")
        return text.replace(self.folder, "the project", 1) if is_in_project else text

    def _of_code(self, value: Any) -> Any:
        """What stands for a module, a class or any kind of function; None for anything else."""
        if isinstance(value, ModuleType):
            if self.user.has_module(value):
                return self.of_module(value)
            return self.note_package(value.__name__), value.__name__
        if (home := self._installed_home(value)) is not None:
            return self.note_package(home), value.__name__
        if isinstance(value, type):
            return self.of_class(value)
        if isinstance(value, FunctionType):
            return self.of_function(value)
        if isinstance(value, MethodType):
            return self.each((value.__func__, value.__self__))
        if isinstance(value, classmethod | staticmethod):
            return type(value).__name__, self.hash(value.__func__)
        if isinstance(value, property):
            return "property", self.each((value.fget, value.fset))
        if isinstance(value, cached_property):
            return "property", self.hash(value.func)
        if not self.user.has_class(type(value)) and "__wrapped__" in getattr(value, "__dict__", ()):
            return type(value).__name__, self.hash(value.__wrapped__)  # As functools.cache.
        return None

    def _installed_home(self, value: Any) -> str | None:
        """The installed module that offers this very function or class under its name."""
        if isinstance(value, type):
            return None if self.user.has_class(value) else value.__module__
        if not callable(value):
            return None
        home, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
        if not isinstance(home, str) or not isinstance(name, str) or home == "__main__":
            return None
        module = sys.modules.get(home)
        return home if getattr(module, name, None) is value and not self.user.has_module(module) else None

    def _of_array(self, value: Any) -> Any:
        """What stands for a dense or sparse array or a tensor; None for anything else."""
        if type(value) in (np.ndarray, np.memmap, np.matrix) or isinstance(value, np.generic):
            if value.dtype.hasobject:
                return value.shape, self.hash(value.tolist())
            return value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()
        if sp.issparse(value):
            matrix = sp.coo_array(value, copy=True)
            matrix.sum_duplicates()
            return type(value).__name__, matrix.shape, self.each((np.array(matrix.coords, np.int64), matrix.data))
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            tensor = value.detach().cpu().to(torch.complex128 if value.is_complex() else torch.float64).resolve_conj()
            if tensor.layout == torch.strided:
                return str(value.dtype), self.hash(tensor.numpy())
            entries = tensor.to_sparse_coo().coalesce()
            return tuple(value.shape), self.each((entries.indices(), entries.values()))
        return None

    def _of_instance(self, value: Any) -> Any:
        """What pickle would store of an object."""
        kind = type(value)
        if isinstance(value, _INERT) or value is os.environ:
            return kind.__name__
        if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
            return "an open file"  # Its content is seen when it is opened.
        if isinstance(value, np.random.RandomState | random.Random) or _is_unseeded(value):
            self.unknown.add("random generator")
            return kind.__name__
        # The objects of these packages hold counters and addresses, which differ from run to run.
        if kind.__module__.partition(".")[0] in (*FRAMEWORKS, "ctypes"):
            return self._of_unknown(value)
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # Objects of C libraries refuse in many ways.
            return self._of_unknown(value)
        if isinstance(reduced, str):
            return reduced
        parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
        if len(parts) > 2 and isinstance(parts[2], dict):
            parts[2] = [(key, parts[2][key]) for key in sorted(parts[2], key=str) if not self._is_derived(kind, key)]
        return self.hash(kind), self.each(parts)

    def _is_derived(self, kind: type, attribute: object) -> bool:
        """Whether an installed class fills in this attribute on first use."""
        return not self.user.has_class(kind) and isinstance(getattr(kind, str(attribute), None), cached_property)

    def _of_unknown(self, value: Any) -> str:
        self.unknown.add(f"{type(value).__name__} object")
        if self.file is not None:
            with suppress(OSError):
                return source_digest(Path(self.file).read_bytes())
        return type(value).__name__


def _is_unseeded(value: Any) -> bool:
    if not isinstance(value, np.random.Generator):
        return False
    entropy = getattr(value.bit_generator.seed_seq, "entropy", 0)
    return isinstance(entropy, int) and entropy > _LARGEST_TYPED_SEED


def _is_scratch_folder(text: str) -> bool:
    """Whether a path is that of an empty temporary folder, whose random name changes with each run."""
    with suppress(OSError, ValueError):
        return (
            text.startswith("/") and Path(text).parent == Path(tempfile.gettempdir()) and not any(Path(text).iterdir())
        )
    return False
