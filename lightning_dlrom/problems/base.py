"""What the library asks of a PDE."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.fields import Joint, Law
from lightning_dlrom.problems.identity.code import functions_of, read
from lightning_dlrom.problems.symmetries import Symmetry
from lightning_dlrom.problems.system import System, Tangents, differentiated
from lightning_dlrom.spaces import Array, Space

Backend = Literal["auto", "firedrake", "embedded"]


class Solver(ABC):
    """Solves one sample at a time. It is built once in each worker process.

    Attributes:
        signature: Text that changes when the equation does, if the solver can tell.
        derived_spaces: The space of each output of `derive`, by name; complete once that has been called. A number's
            is `Space.parameters([name])`, or that `over` the times.
        derived_signature: Text that changes when `derive` does.
        system: Its equations, if it can show them. Tangents and projections are made from those.
    """

    input_space: Space
    output_space: Space
    signature: str = ""
    derived_spaces: dict[str, Space] = {}  # noqa: RUF012 (it is replaced, never changed)
    derived_signature: str = ""
    system: System | None = None

    @abstractmethod
    def __call__(self, mu: Array) -> Array:
        """The flat solution for a flat input."""

    def differentiated(self, mu: Array, directions: Array, known: Array | None = None) -> tuple[Array, Tangents]:
        """The solution and its tangents, if the solver has a `system`; see `system.differentiated`."""
        assert self.system is not None
        return differentiated(self.system, mu, directions, known)

    def derive(self, mu: Array, u: Array) -> dict[str, Array]:
        """The derived outputs of one snapshot. It solves nothing.

        Args:
            mu: Of shape (input size,).
            u: Its solution, of shape (output size,).

        Returns:
            The flat values of each output, by name.
        """
        return {}


class Problem(ABC):
    """A random input and a solver. Subclass `FiredrakeProblem` or `PythonProblem`.

    The constructor's arguments become `--problem.*` options.
    """

    @abstractmethod
    def law(self) -> Law | dict[str, Law]:
        """The law of the input, or independent laws of several inputs by name."""

    @abstractmethod
    def backend(self, requested: Backend, mesh_file: Path | None) -> str:
        """Which solver serves the request. Raises if none can.

        Args:
            requested: "auto", "firedrake" or "embedded".
            mesh_file: A mesh in place of the problem's own, if there is one.

        Returns:
            "firedrake" or "embedded".
        """

    @abstractmethod
    def solver(self, backend: str, mesh_file: Path | None = None) -> Solver:
        """Build the solver in this process. Workers call this, and so can you, to debug a problem.

        Args:
            backend: "firedrake" or "embedded". A `PythonProblem` ignores it.
            mesh_file: A mesh in place of the problem's own.

        Returns:
            A function from one flat input to its flat solution, with the spaces of both as attributes.
        """

    def symmetries(self) -> list[Symmetry]:
        """Maps that turn one snapshot into another. Each is checked against the solver before use."""
        return []

    def quantities(self) -> dict[str, Callable[..., float]]:
        """Quantities of interest for `uq`: functions f(u) or f(u, space) of one solution."""
        return {}

    def laws(self) -> dict[str, Law]:
        """The law of each input by name; a single input is called "mu"."""
        law = self.law()
        laws = law if isinstance(law, dict) else {"mu": law}
        if not laws or not all(isinstance(item, Law) for item in laws.values()):
            raise InputError(f"{type(self).__name__}.law must return a Law or a dict of them, not {law!r}.")
        return laws

    def joint_law(self) -> Law:
        """The law of the whole flat input."""
        laws = self.laws()
        return Joint(laws) if len(laws) > 1 else next(iter(laws.values()))

    def assemble_input_space(self, field_space: Callable[[str], Space]) -> Space:
        """Lay the inputs end to end, given the space of each that is a field."""
        parts = {
            name: Space.parameters([name]) if law.n_parameters == 1 else field_space(name)
            for name, law in self.laws().items()
        }
        return Space.product(parts) if len(parts) > 1 else next(iter(parts.values()))


def call_with(method: Callable[..., Any], fixed: tuple[Any, ...], inputs: Mapping[str, Any], **extras: Any) -> Any:
    """Call a user's method with `fixed`, then whichever inputs and extras it names.

    A problem's only input may have any name.
    """
    available, named = {**extras, **inputs}, dict[str, Any]()
    for parameter in list(inspect.signature(method).parameters.values())[len(fixed) :]:
        if parameter.kind is parameter.VAR_KEYWORD:
            named.update(inputs)
        elif parameter.name in available:
            named[parameter.name] = available[parameter.name]
        elif parameter.default is parameter.empty:
            if len(inputs) != 1:
                raise InputError(
                    f"{method.__qualname__} takes {parameter.name!r}, but there is no such input. "
                    f"Name its arguments after these: {', '.join(available)}."
                )
            named[parameter.name] = next(iter(inputs.values()))
    return method(*fixed, **named)


def as_solution(result: Any) -> Array:
    """A solver's result as an array. None and masked values are how many solvers say that they failed."""
    if result is None:
        raise SolverError("the solver returned None")
    if np.ma.is_masked(result):
        raise SolverError("the solution has masked values")
    return np.asarray(result)


class PythonProblem(Problem):
    """A problem whose solver is any Python code. Define `law`, `output_space` and `solve`."""

    @abstractmethod
    def output_space(self) -> Space:
        """The space of solutions."""

    def input_space(self, name: str) -> Space:
        """The space of the input field of that name; by default that of the solutions.

        Args:
            name: A key of `law`; "mu" if that returns one law. Single numbers need no space.

        Returns:
            Its space. `solve` gets the input as an array of that space's shape.
        """
        return self.output_space()

    solve: Callable[..., Array]
    """The solution for the inputs that it names: arrays in their space's shape, or numbers."""

    derived: Callable[..., dict[str, Any]] = staticmethod(lambda u: {})
    """Outputs that are learnt beside the solution, by name, from u and the inputs that it names.

    Each is a number, one number for each time of a trajectory, or a pair (array, its `Space`).
    """

    def backend(self, requested: Backend, mesh_file: Path | None) -> str:
        name = type(self).__name__
        if requested == "firedrake" or mesh_file is not None:
            raise InputError(f"{name} brings its own solver and mesh. Leave out --data.backend and --data.mesh.")
        if not hasattr(self, "solve"):
            raise InputError(f"{name} needs a method solve(self, mu) that returns the solution.")
        return "embedded"

    def solver(self, backend: str, mesh_file: Path | None = None) -> Solver:
        return _PythonSolver(self)


class _PythonSolver(Solver):
    def __init__(self, problem: PythonProblem) -> None:
        self.problem = problem
        self.input_space = problem.assemble_input_space(problem.input_space)
        self.output_space = problem.output_space()
        self.shapes = {
            name: () if law.n_parameters == 1 else problem.input_space(name).shape
            for name, law in problem.laws().items()
        }
        self.ends = np.cumsum([int(np.prod(shape)) for shape in self.shapes.values()])[:-1]
        functions = functions_of(getattr(problem.derived, "__func__", problem.derived))
        self.derived_signature = " ".join(read(function.__code__)[0] for function in functions)

    def _named(self, mu: Array) -> dict[str, Any]:
        pieces = zip(self.shapes.items(), np.split(mu.copy(), self.ends), strict=True)
        return {name: piece.reshape(shape) if shape else float(piece[0]) for (name, shape), piece in pieces}

    def __call__(self, mu: Array) -> Array:
        solution = as_solution(call_with(self.problem.solve, (), self._named(mu)))
        shape = self.output_space.shape
        if np.iscomplexobj(solution) or solution.shape not in (shape, (self.output_space.size,)):
            raise InputError(f"solve must return real values of shape {shape}, not {solution.dtype} {solution.shape}.")
        return solution.ravel()

    def derive(self, mu: Array, u: Array) -> dict[str, Array]:
        given = call_with(self.problem.derived, (u.reshape(self.output_space.shape).copy(),), self._named(mu))
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise InputError(f'derived must return a dict by name, such as {{"peak": u.max()}}, not {given!r:.60}.')
        pairs = {name: self._with_space(name, value) for name, value in given.items()}
        self.derived_spaces = self.derived_spaces or {name: space for name, (_, space) in pairs.items()}
        return {name: values for name, (values, _) in pairs.items()}

    def _with_space(self, name: str, given: Any) -> tuple[Array, Space]:
        """What `derived` gave under a name, as flat values and their space."""
        times = self.output_space.times
        if isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Space):
            values, space = np.asarray(given[0]), given[1]
        else:
            values, space = np.atleast_1d(given), Space.parameters([name])
            space = space.over(times) if times is not None and values.shape == times.shape else space
        if values.dtype.kind not in "fiub" or values.shape not in (space.shape, (space.size,)):
            raise InputError(
                f"derived gave {values.dtype} values of shape {values.shape} for {name!r}. Give a real number, one for "
                "each time of a trajectory, or a pair (array, Space) in which the array has the space's shape."
            )
        return values.ravel(), space
