"""A PDE as a law, a solver and quantities of interest. Importing this does not import Firedrake."""

from lightning_dlrom.problems.base import Problem, PythonProblem, Solver
from lightning_dlrom.problems.forms import FiredrakeProblem, TimeDependentProblem
from lightning_dlrom.problems.lazy import fd
from lightning_dlrom.problems.symmetries import Reflection, SignFlip, Symmetry

__all__ = [
    "FiredrakeProblem",
    "Problem",
    "PythonProblem",
    "Reflection",
    "SignFlip",
    "Solver",
    "Symmetry",
    "TimeDependentProblem",
    "fd",
]
