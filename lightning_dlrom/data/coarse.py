"""A cheaper version of a problem, such as one on a coarser mesh: how it is named, solved and recognised again."""

import inspect
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_dlrom.data.cache import differences, doubts, new_claim
from lightning_dlrom.data.repeatability import reproduces
from lightning_dlrom.errors import InputError
from lightning_dlrom.problems import Problem
from lightning_dlrom.problems.identity.code import UserCode
from lightning_dlrom.problems.identity.fingerprint import fingerprint
from lightning_dlrom.problems.pool import SolverPool
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.teachers.base import Labels
from lightning_dlrom.teachers.carrying import carrier_of_inputs
from lightning_dlrom.teachers.corrected import CheapSolver

OPTION = "--data.coarse"
# So many solves are kept with the labels, to check a solver that cannot be told by its code and files.
WITNESSES = 2


def with_options(problem: Problem, changes: Mapping[str, Any]) -> Problem:
    """The problem with some of its constructor's arguments changed. The others are read from its attributes."""
    kind, user = type(problem), UserCode.of(type(problem))
    parameters = inspect.signature(kind).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if (unknown := [name for name in changes if name not in parameters]) and not takes_any:
        raise InputError(
            f"{OPTION} names {', '.join(unknown)}, but the options of {kind.__name__} are: "
            f"{', '.join(parameters) or 'none'}. For another mesh file, use {OPTION}_mesh."
        )
    arguments = {name: vars(problem)[name] for name in parameters if name in vars(problem)}
    lost = [name for name, each in parameters.items() if name not in arguments and each.default is each.empty]
    is_complete = all(parameters[name].kind in _VARIADIC for name in lost)
    if not is_complete or fingerprint(kind(**arguments), user).parts != fingerprint(problem, user).parts:
        raise InputError(
            f"This {kind.__name__} cannot be made again from its attributes, so its options cannot be changed. Keep "
            f"each argument of __init__ in an attribute of the same name, or give a whole {kind.__name__} as `coarse`."
        )
    return kind(**{**arguments, **changes})


_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class CoarseSolver(CheapSolver):
    """Solves the cheaper version for inputs of the true problem.

    Args:
        pool: The cheaper version's workers.
        input_space: That of the true problem.

    Attributes:
        failure: Why a solve failed, if any did.
    """

    name = "the coarse version"

    def __init__(self, pool: SolverPool, input_space: Space) -> None:
        self.pool, self.space = pool, pool.output_space
        try:
            self._carry = carrier_of_inputs(input_space, pool.input_space)
        except InputError as error:
            raise InputError(f"The inputs cannot be carried to the problem of {OPTION}. {error}") from error
        self.failure: str | None = None
        self._witness: dict[str, Array] = {}

    def __call__(self, inputs: Array) -> Labels:
        began, carried = time.perf_counter(), self._carry(inputs)
        solutions, failures = self.pool.attempt(carried)
        self.failure = self.failure or next(iter(failures.values()), None)
        if not self._witness and len(solved := np.setdiff1d(np.arange(len(inputs)), list(failures))[:WITNESSES]):
            self._witness = {"inputs": carried[solved], "outputs": solutions[solved]}
        return Labels(solutions, (time.perf_counter() - began) * min(self.pool.count, len(inputs)) / len(inputs))

    @property
    def key(self) -> list[Any]:
        """Plain values that change with its code, options and meshes."""
        return [self.pool.parts, self.pool.input_space.digest, self.space.digest]

    def record(self) -> dict[str, Any]:
        """What `is_unchanged` needs to know of the solves so far."""
        return {"claim": new_claim(self.pool), "witness": self._witness}

    def is_unchanged(self, record: dict[str, Any]) -> bool:
        """Whether it is still the solver that a record was made of, as the cache tells that of a set."""
        claim, witness = record["claim"], record["witness"]
        if differences(claim, self.pool):
            return False
        if not doubts(claim, self.pool):
            return True
        return bool(witness) and reproduces(self.pool, witness["inputs"], witness["outputs"])
