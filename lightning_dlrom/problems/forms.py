"""Problems stated in UFL and solved by Firedrake."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal

from lightning_dlrom.errors import SolverError
from lightning_dlrom.problems.base import Backend, Problem, Solver, call_with
from lightning_dlrom.problems.firedrake.inputs import TIME_MESH
from lightning_dlrom.problems.firedrake.setting import OwnSolve
from lightning_dlrom.problems.firedrake.solver import FiredrakeSolver
from lightning_dlrom.problems.firedrake.statement import hook
from lightning_dlrom.problems.lazy import INSTALL, Expression, fd, has_firedrake

Norm = Literal["L2", "H1", "H10"]
OPTIONAL_METHODS = ("nullspace", "initial_guess", "mesh_motion", "derived", "solve")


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

    These methods are optional:

    - `nullspace(self, space)`: a Firedrake `VectorSpaceBasis` or `MixedVectorSpaceBasis`. The solution is
      L²-orthogonal to it, so a constant gives zero mean.
    - `initial_guess(self, space, <inputs>)`: where Newton's method starts, as UFL or a Function; by default at zero.
    - `mesh_motion(self, mesh, <inputs>)`: a UFL vector by which every point of the mesh moves. Or a dict of such
      vectors by boundary marker: the rest of the boundary then stays, and the interior follows.
    - `derived(self, u, <inputs>)`: further outputs by name. An integral gives a number. An expression, or a pair of
      an expression and its function space, gives a field.
    - `solve(self, space, <inputs>)`: your own code in place of `residual`. It returns a Function in that space, or
      for a trajectory yields one for each saved time.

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
        """The function space of u; continuous and piecewise linear by default.

        Args:
            mesh: The problem's mesh.

        Returns:
            A Firedrake function space: scalar, vector or mixed. The parts of a mixed one become fields, by `name`.
        """
        return fd.FunctionSpace(mesh, "CG", 1)

    def input_space(self, mesh: Any, name: str) -> Any:
        """The function space of the input field of that name; continuous and piecewise linear by default.

        Args:
            mesh: The problem's mesh.
            name: A key of `law`; "mu" if that returns one law. Single numbers need no space.

        Returns:
            A Firedrake function space, or the result of `boundary_space` or `time_space`.
        """
        return fd.FunctionSpace(mesh, "CG", 1)

    def boundary_space(self, mesh: Any, marker: int | tuple[int, ...], degree: int = 1) -> Any:
        """For `input_space`: continuous functions on a part of the boundary alone.

        Methods get such an input as a Function on the whole mesh, but only its values on that boundary mean anything.

        Args:
            mesh: The problem's mesh.
            marker: The number of that part, as in `fd.ds(marker)`, or several.
            degree: Of the Lagrange elements.

        Returns:
            A Firedrake function space on that part.
        """
        return fd.FunctionSpace(fd.Submesh(mesh, mesh.topological_dimension - 1, marker), "CG", degree)

    residual: Callable[..., Any]
    """F as a UFL form, from (u, v) and the inputs that it names. It may be nonlinear in u."""

    boundary_conditions: Callable[..., list[Any]] = staticmethod(lambda space: [])
    """Dirichlet conditions, from the function space and the inputs that it names."""

    # Declared, so that the cache knows that solves use them.
    nullspace: Callable[..., Any] | None
    initial_guess: Callable[..., Any] | None
    mesh_motion: Callable[..., Any] | None
    solve: Callable[..., Any] | None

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
        if not hook(self, "residual") and not hook(self, "solve"):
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
        has_more = any(hook(self, name) for name in OPTIONAL_METHODS)
        if self.stand_in is None or has_more or type(self).solver is not FiredrakeProblem.solver:
            return False
        try:
            return self.statement() == self.stand_in.statement(self)
        except Exception:  # A form that cannot be read as text is not one that the stand-in knows.
            return False

    def solver(self, backend: str, mesh_file: Path | None = None) -> Solver:
        if backend == "embedded" and self.stand_in is not None:
            return self.stand_in.solver(self, mesh_file)
        kind = OwnSolve if hook(self, "solve") else FiredrakeSolver
        return kind(self, mesh_file, self if isinstance(self, TimeDependentProblem) else None)


class TimeDependentProblem(FiredrakeProblem):
    """(∂u/∂t, v) + F(u; v) = 0, by implicit Runge-Kutta steps. A snapshot is the trajectory.

    `residual`, `boundary_conditions` and `derived` may also name `t`.

    Attributes:
        end_time: The last time.
        steps: The number of time steps.
        saved: How many evenly spaced states a trajectory keeps. It must divide `steps`.
        include_start: Whether it also keeps the state at t = 0.
        scheme: "radau" is of third order, and damps what the steps cannot resolve. "gauss" (fourth order) and
            "midpoint" (second) conserve energy. "euler" is of first order. A tuple names any other implicit tableau of
            Irksome with its arguments, as in ("RadauIIA", 3).
    """

    end_time: float = 1.0
    steps: int = 20
    saved: int = 10
    include_start: bool = False
    scheme: str | tuple[Any, ...] = "radau"

    def time_space(self, degree: int = 1) -> Any:
        """For `input_space`: functions of time, with a cell for each step. Methods get such an input's value at t.

        Args:
            degree: Of the elements. With 0 the input is constant within a step.

        Returns:
            A Firedrake function space on the interval from 0 to `end_time`.
        """
        times = fd.IntervalMesh(self.steps, self.end_time, name=TIME_MESH, comm=fd.COMM_SELF)
        return fd.FunctionSpace(times, "CG" if degree else "DG", degree)

    initial_condition: Callable[..., Any] = staticmethod(lambda space: 0.0)
    """u at t = 0 as a UFL expression, from the function space and the inputs that it names."""

    time_term: Callable[..., Any] = staticmethod(lambda rate, v: fd.inner(rate, v) * fd.dx)
    """The form of ∂u/∂t, from (rate, v) and the inputs that it names."""
