"""Problems stated in UFL and solved by Firedrake."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal

from lightning_dlrom.errors import SolverError
from lightning_dlrom.problems.base import Backend, Problem, Solver, call_with
from lightning_dlrom.problems.firedrake.solver import FiredrakeSolver
from lightning_dlrom.problems.lazy import INSTALL, Expression, fd, has_firedrake

Norm = Literal["L2", "H1", "H10"]


class StandIn(ABC):
    """A solver that needs no Firedrake, for exactly one statement of a problem."""

    @abstractmethod
    def statement(self, problem: Any) -> str:
        """The `FiredrakeProblem.statement` that this solves."""

    @abstractmethod
    def solver(self, problem: Any, mesh_file: Path | None) -> Solver:
        """Build the solver."""


class FiredrakeProblem(Problem):
    """Find u with F(u; v) = 0 for all v. Define `mesh`, `law` and `residual`.

    Reach Firedrake through `fd`, so that the file can be imported without it. Methods get the inputs
    that they name after their fixed arguments: a Function for a field, a Constant for a number.

    Attributes:
        norm: The inner product of solutions. "H10" is ∫∇u·∇v, plus ∫uv over the boundary alone.
        input_norm: That of the input fields.
        solver_parameters: PETSc options, in place of the default direct solvers.
        stand_in: What may solve this problem where Firedrake is absent.
    """

    norm: Norm = "L2"
    input_norm: Norm = "L2"
    solver_parameters: dict[str, Any] | None = None
    stand_in: ClassVar[StandIn | None] = None

    @abstractmethod
    def mesh(self) -> Any:
        """The Firedrake mesh. `--data.mesh` replaces it."""

    def output_space(self, mesh: Any) -> Any:
        """The function space of u; continuous and piecewise linear by default."""
        return fd.FunctionSpace(mesh, "CG", 1)

    def input_space(self, mesh: Any, name: str) -> Any:
        """The function space of the input field of that name; continuous and piecewise linear by default."""
        return fd.FunctionSpace(mesh, "CG", 1)

    residual: Callable[..., Any]
    """F as a UFL form, from (u, v) and the inputs that it names. It may be nonlinear in u."""

    boundary_conditions: Callable[..., list[Any]] = staticmethod(lambda space: [])
    """Dirichlet conditions, from the function space and the inputs that it names."""

    def statement(self) -> str:
        """All that the methods tell Firedrake, as text. It is found by running them on symbols."""
        mesh, space, u, v = map(Expression, ("mesh", "V", "u", "v"))
        inputs = {name: Expression(name) for name in self.laws()}
        with fd.recording():
            fields = [name for name, law in self.laws().items() if law.n_parameters != 1]
            parts = [
                self.mesh(),
                self.output_space(mesh),
                [self.input_space(mesh, name) for name in fields],
                call_with(self.residual, (u, v), inputs),
                call_with(self.boundary_conditions, (space,), inputs),
                (self.norm, self.input_norm, self.solver_parameters, isinstance(self, TimeDependentProblem), fd.calls),
            ]
        return "\n".join(map(repr, parts))

    def backend(self, requested: Backend, mesh_file: Path | None) -> str:
        name = type(self).__name__
        if not hasattr(self, "residual"):
            raise SolverError(f"{name} needs a method residual(self, u, v, mu) that returns its UFL form.")
        if requested != "embedded" and has_firedrake():
            return "firedrake"
        if requested == "firedrake":
            raise SolverError(f"--data.backend firedrake needs Firedrake. {INSTALL}.")
        if not self._stand_in_fits():
            remedy = "Leave out --data.backend embedded" if has_firedrake() else INSTALL
            raise SolverError(
                f"{name} needs Firedrake: the embedded solver serves only the forms that ship with it, "
                f"unedited. {remedy}."
            )
        return "embedded"

    def _stand_in_fits(self) -> bool:
        if self.stand_in is None or type(self).solver is not FiredrakeProblem.solver:
            return False
        try:
            return self.statement() == self.stand_in.statement(self)
        except Exception:  # A form that cannot be read as text is not one that the stand-in knows.
            return False

    def solver(self, backend: str, mesh_file: Path | None = None) -> Solver:
        if backend == "embedded" and self.stand_in is not None:
            return self.stand_in.solver(self, mesh_file)
        return FiredrakeSolver(self, mesh_file, self if isinstance(self, TimeDependentProblem) else None)


class TimeDependentProblem(FiredrakeProblem):
    """(∂u/∂t, v) + F(u; v) = 0, by implicit Euler steps. A snapshot is the trajectory.

    `residual` and `boundary_conditions` may also name `t`.

    Attributes:
        end_time: The last time.
        steps: The number of time steps.
        saved: How many evenly spaced states a trajectory keeps. It must divide `steps`.
    """

    end_time: float = 1.0
    steps: int = 20
    saved: int = 10

    initial_condition: Callable[..., Any] = staticmethod(lambda space: 0.0)
    """u at t = 0 as a UFL expression, from the function space and the inputs that it names."""

    time_term: Callable[..., Any] = staticmethod(lambda rate, v: fd.inner(rate, v) * fd.dx)
    """The form of ∂u/∂t, from (rate, v) and the inputs that it names."""
