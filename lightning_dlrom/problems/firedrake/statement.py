"""What the solver reads of a problem. `FiredrakeProblem` and `TimeDependentProblem` document each part."""

from collections.abc import Callable
from typing import Any, Protocol

from lightning_dlrom.fields import Law
from lightning_dlrom.spaces import Space


class Equation(Protocol):
    """F(u; v) = 0, with its mesh, spaces and inputs."""

    @property
    def norm(self) -> str: ...
    @property
    def input_norm(self) -> str: ...

    solver_parameters: dict[str, Any] | None
    residual: Callable[..., Any]
    boundary_conditions: Callable[..., list[Any]]

    def mesh(self) -> Any: ...
    def output_space(self, mesh: Any) -> Any: ...
    def input_space(self, mesh: Any, name: str) -> Any: ...
    def laws(self) -> dict[str, Law]: ...
    def assemble_input_space(self, field_space: Callable[[str], Space]) -> Space: ...


class Evolution(Protocol):
    """What makes an equation depend on time."""

    end_time: float
    steps: int
    saved: int
    include_start: bool
    scheme: str | tuple[Any, ...]
    initial_condition: Callable[..., Any]
    time_term: Callable[..., Any]


def hook(problem: object, name: str) -> Callable[..., Any] | None:
    """One of the optional methods, if the problem has it."""
    method = getattr(problem, name, None)
    return method if callable(method) else None
