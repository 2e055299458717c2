"""Draws the pictures of docs/gallery.md: one input of each recipe, and its true solution. It needs Firedrake.

Run it from the repository's root: `python -m scripts.draw_gallery`.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_dlrom.fields import draw
from lightning_dlrom.problems import Problem
from lightning_dlrom.spaces import POINTS, Array, Field
from lightning_dlrom.spaces.evaluation import evaluation
from lightning_dlrom.spaces.moving import MovingSpace
from recipes import beam, burgers, darcy, elasticity, flow, heat, helmholtz, hole, inclusion, semilinear, wave

FOLDER = Path("docs/images")
PIXELS = 160


class Picture(NamedTuple):
    """A problem, and titles for its first input and the first field of its solution.

    Attributes:
        input_title: None if the inputs are to be listed as numbers.
        deformed: Whether to move the domain by the solution.
    """

    problem: Problem
    input_title: str | None
    output_title: str
    deformed: bool = False


PICTURES = {
    "darcy": Picture(darcy.Darcy(), "log-permeability", "pressure"),
    "burgers": Picture(burgers.Burgers(), "initial state", "final state"),
    "inclusion": Picture(inclusion.Inclusion(), None, "concentration"),
    "elasticity": Picture(elasticity.Elasticity(), "Young's modulus", "|displacement|"),
    "heat": Picture(heat.Heat(), "conductivity", "final temperature"),
    "semilinear": Picture(semilinear.Semilinear(), "x", "u"),
    "flow": Picture(flow.Flow(), "viscosity", "|velocity|"),
    "cavity": Picture(flow.Flow(cells=20, reynolds=70, cavity=True), "viscosity", "|velocity|"),
    "beam": Picture(beam.Beam(), "Young's modulus", "|displacement|", deformed=True),
    "wave": Picture(wave.Wave(), "speed", "final displacement"),
    "hole": Picture(hole.Hole(), None, "|displacement|"),
    "helmholtz": Picture(helmholtz.Helmholtz(), "a", "u"),
}


def paint(axes: Any, title: str, field: Field, sample: Array, deformed: bool = False) -> None:
    """One field of a flat sample, at its last time. A vector is shown by its length."""
    components = sample[field.dofs[-1]]
    axes.set_title(title)
    if field.nodes.shape[1] == 1:
        axes.plot(field.nodes[:, 0], components[0])
        return
    ticks = np.linspace(field.nodes.min(axis=0), field.nodes.max(axis=0), PIXELS)
    points = np.stack(np.meshgrid(*ticks.T), axis=-1)
    matrix, outside = evaluation(field, points.reshape(-1, 2))
    values = (matrix @ components.T).reshape(PIXELS, PIXELS, -1)
    shown = values[..., 0] if len(components) == 1 else np.linalg.norm(values, axis=-1)
    shown = np.ma.masked_where(outside.reshape(PIXELS, PIXELS) > 1e-6, shown)
    x, y = np.moveaxis(points + values if deformed else points, -1, 0)
    drawn = axes.contourf(x, y, shown, levels=np.linspace(shown.min(), shown.max(), 13))
    axes.figure.colorbar(drawn, ticks=MaxNLocator(5), shrink=0.8)
    axes.set(aspect="equal", xticks=[], yticks=[])


def list_numbers(axes: Any, fields: dict[str, Field], mu: Array) -> None:
    """The inputs that are single numbers."""
    lines = [f"{name} = {mu[field.dofs.item()]:.2f}" for name, field in fields.items() if field.dofs.size == 1]
    axes.text(0.5, 0.5, "\n".join(lines), ha="center", va="center")
    axes.axis("off")


def figure_of(picture: Picture) -> Figure:
    """One snapshot of the recipe's default set."""
    problem = picture.problem
    solver = problem.solver(problem.backend("auto", None))
    [mu] = draw(problem.joint_law().sampler(solver.input_space), seed=0, indices=[1])
    u, space = solver(mu), solver.output_space
    if hasattr(problem, "mesh_motion"):
        points = solver.derive(mu, u)[POINTS]
        space = MovingSpace(space, solver.derived_spaces[POINTS]).on(points)

    figure = Figure(figsize=(6.0, 2.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    if picture.input_title is None:
        list_numbers(left, solver.input_space.fields, mu)
    else:
        paint(left, picture.input_title, solver.input_space.field(), mu)
    paint(right, picture.output_title, space.field(), u, picture.deformed)
    return figure


if __name__ == "__main__":
    for name, picture in PICTURES.items():
        figure_of(picture).savefig(FOLDER / f"{name}.png", dpi=75, bbox_inches="tight")
