"""The recipes of flow, the beam, the wave and the plate's hole, as problems of the suite. Their samples need Firedrake.

Every contender learns from the snapshots alone, in the recipe's own spaces. The hole's errors are those on its
reference mesh; `benchmarks.shapes` has them on each sample's shape. Helmholtz is in `published`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from benchmarks.common import configured
from benchmarks.suite.problem import TEST_SAMPLES, Problem
from lightning_dlrom import ArrayDataModule
from lightning_dlrom.problems import fd
from lightning_dlrom.problems.firedrake.spaces import space_of
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.spaces.evaluation import transfer


class Recipe:
    """The law and the solver of `python -m recipes.LINE`, built on first use."""

    def __init__(self, line: str) -> None:
        self.line = line

    @cached_property
    def solver(self) -> Any:
        return configured(self.line)[1].problem.solver("firedrake")

    @cached_property
    def sampler(self) -> Any:
        return self.solver.problem.joint_law().sampler(self.solver.input_space)

    @cached_property
    def output_space(self) -> Space:
        """The solver's, but with a pressure at the velocity's nodes. It is the same function, and suits an FNO."""
        if "pressure" not in self.solver.output_space.fields:
            return self.solver.output_space
        velocity = self.solver.layout.function_space.sub(0).collapse()
        pressure = fd.FunctionSpace(velocity.mesh(), "CG", 2)
        return Space.product({"velocity": space_of(velocity), "pressure": space_of(pressure)})

    def draw(self, rng: np.random.Generator) -> Array:
        """One input."""
        return self.sampler(torch.from_numpy(rng.standard_normal((1, self.sampler.dimension)))).numpy()[0]

    def solve(self, inputs: Array) -> Array:
        """The solution for each input."""
        solutions = np.array([self.solver(mu) for mu in inputs])
        if self.output_space is not self.solver.output_space:
            solutions = solutions @ transfer(self.solver.output_space, self.output_space).T
        return solutions.reshape(-1, *self.output_space.shape)


@dataclass(frozen=True, kw_only=True)
class RecipeProblem(Problem):
    """A problem whose samples lie in a recipe's spaces."""

    recipe: Recipe

    def datamodule(self, count: int) -> ArrayDataModule:
        inputs, outputs = self.samples(TEST_SAMPLES + count)
        test, given = slice(TEST_SAMPLES), slice(TEST_SAMPLES, None)
        spaces = self.recipe.solver.input_space, self.recipe.output_space
        return ArrayDataModule(inputs[given], outputs[given], inputs[test], outputs[test], spaces=spaces)


def _problem(name: str, traits: str, line: str) -> Problem:
    recipe = Recipe(line)
    return RecipeProblem(name, traits, recipe.draw, recipe.solve, counts=(200,), recipe=recipe)


PROBLEMS = [
    _problem("cylinder", "Navier-Stokes, 2D, a field and a boundary input", "flow"),
    _problem("cavity", "Navier-Stokes, 2D, enclosed", "flow --preset cavity"),
    _problem("beam", "hyperelastic, 2D, a field and a load", "beam"),
    _problem("beam-3d", "hyperelastic, 3D, a field and a load", "beam --preset 3d"),
    _problem("membrane", "wave, 2D, a field and a process in time", "wave"),
    _problem("hole", "elastic, 2D, a shape from 3 parameters and a boundary field", "hole"),
]
