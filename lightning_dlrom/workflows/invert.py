"""The posterior of a problem's input, given point observations of its solution."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import chdtri
from torch import Tensor

from lightning_dlrom import figures
from lightning_dlrom.data.generated import ProblemDataModule
from lightning_dlrom.data.observations import Observations, read_observations
from lightning_dlrom.errors import SolverError
from lightning_dlrom.figures import Curve
from lightning_dlrom.report import Section, Table, write_report
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.storage import atomic, write_json
from lightning_dlrom.uq import Likelihood, Posterior, ReducedMap
from lightning_dlrom.uq.posterior import MAX_RHAT, MIN_ESS, infer_reduced
from lightning_dlrom.workflows.options import opened
from lightning_dlrom.workflows.run import Run

log = logging.getLogger(__name__)

SAVED_SAMPLES = 1000


def invert(
    data: ProblemDataModule,
    run: Run,
    surrogate: Path,
    observations: Path,
    noise: float | None = None,
    field: str | None = None,
    exact: bool = False,
    surrogate_error: bool = True,
    chains: int | None = None,
    steps: int | None = None,
    classes: list[str] | None = None,
) -> Posterior:
    """Infer the input from noisy point observations, with the problem's law as the prior.

    Args:
        data: The problem.
        run: Where the results go.
        surrogate: A surrogate of this very problem.
        observations: A table of coordinates, value and, optionally, noise.
        noise: The standard deviation where the table gives none; by default 1% of the values' root mean square.
        field: Which field of a mixed space was observed.
        exact: Correct the chains with the true solver, by delayed acceptance.
        surrogate_error: Measure the surrogate's error with a few solves, and put it in the likelihood.
        chains: By default 128, or 8 if exact.
        steps: Of each chain; by default 3000, or 300 true solves if exact, and more if they have not mixed.
        classes: Your own network classes that the surrogate holds, each as module:Class.
    """
    rom = opened(surrogate, classes)
    seen = read_observations(observations, rom.output_space, noise, field)
    if seen.assumed:
        log.warning("No noise was given for some readings: taking 1% of their root mean square (see --noise).")
    with run.open("invert"), data.solver() as pool:
        data.check(rom)
        reduced = ReducedMap.of(rom, data.problem.joint_law().sampler(pool.input_space))
        cheap = reduced.observed(seen.matrix)

        def true(xi: Tensor) -> Array:
            return pool(reduced.inputs(xi.numpy())) @ seen.matrix.T

        likelihood, solver = Likelihood(seen.values, seen.noise), true if exact or surrogate_error else None
        posterior = infer_reduced(
            reduced, seen.matrix, likelihood, solver, exact, data.seed, chains=chains, steps=steps, progress=True
        )
        xi = posterior.draws.reshape(-1, posterior.draws.shape[2])
        some = xi[np.random.default_rng(0).permutation(len(xi))[: min(SAVED_SAMPLES, 2**26 // rom.input_space.size)]]
        samples, predicted = reduced.inputs(some), cheap(torch.from_numpy(some)).numpy() + posterior.likelihood.bias
        misfit = float(posterior.likelihood.residual(cheap)(posterior.laplace.mean[None]).square().sum())
        summary = {
            "mixed": posterior.mixed,
            "rhat": posterior.rhat,
            "ess": posterior.ess,
            "acceptance": posterior.acceptance,
            "exact": exact,
            "misfit": misfit,
            "flagged_share": float(rom.guard(torch.from_numpy(samples)).double().mean()),
        }
        write_json(run.folder / "invert.json", summary)
        notes = _notes(summary, len(seen.values))
        traces = [
            Curve(f"chain {i + 1}", np.arange(len(chain)), chain[:, 0]) for i, chain in enumerate(posterior.draws[:4])
        ]
        sections = [Section("Chains", [*notes, figures.curves(traces, "draw", "first coordinate of the law", log="")])]
        if posterior.mixed:
            arrays = _posterior_arrays(posterior, reduced, xi, rom.input_space)
            arrays |= {"predicted_mean": predicted.mean(axis=0), "predicted_std": predicted.std(axis=0)}
            with atomic(run.folder / "posterior.npz") as partial:
                np.savez(partial, samples=samples.reshape(-1, *rom.input_space.shape), **arrays)
            sections = [*_sections(arrays, seen, rom.input_space), *sections]
        write_report(run.folder / "report.html", f"{run.name}: posterior", sections)
        if not posterior.mixed:
            raise SolverError(f"{notes[0]} See {run.folder / 'report.html'}.")
        print("", *notes, "", sep="\n")
        run.announce("posterior.npz", "invert.json", "report.html")
        return posterior


def _notes(summary: dict[str, Any], count: int) -> list[str]:
    figures_ = f"R-hat {summary['rhat']:.3f}, effective sample size {summary['ess']:.0f}"
    notes = [
        f"The chains have mixed: {figures_}."
        if summary["mixed"]
        else f"The chains have not mixed, so there is no answer: {figures_}, where at most {MAX_RHAT} and at least "
        f"{MIN_ESS} are needed. Raise --steps; if that does not help, the posterior may have several modes."
    ]
    if summary["misfit"] > chdtri(count, 1e-4):
        notes.append(
            f"No input explains the readings within their noise (χ² = {summary['misfit']:.3g} for "
            f"{count}). Check units and noise."
        )
    if summary["flagged_share"] > 0.1 and not summary["exact"]:
        notes.append(
            f"{summary['flagged_share']:.0%} of the samples are unlike the surrogate's training "
            "inputs. Confirm with --exact true."
        )
    return notes


def _posterior_arrays(posterior: Posterior, reduced: ReducedMap, xi: Array, space: Space) -> dict[str, Any]:
    """The mean and spread of the input over all draws, and by the Laplace approximation."""
    best = reduced.inputs(posterior.laplace.mean[None].numpy())[0]

    def moments(rows: Array) -> tuple[Array, Array]:
        blocks = (reduced.inputs(block) - best for block in np.array_split(rows, -(-len(rows) * space.size // 2**21)))
        first, second = np.sum([[block.sum(axis=0), (block**2).sum(axis=0)] for block in blocks], axis=0) / len(rows)
        return best + first, np.sqrt((second - first**2).clip(0))

    white = torch.from_numpy(np.random.default_rng(0).standard_normal((min(len(xi), 4000), xi.shape[1])))
    (mean, std), laplace_std = moments(xi), moments(posterior.laplace.colour(white).numpy())[1]
    return {
        name: x.reshape(space.shape)
        for name, x in {"mean": mean, "std": std, "map": best, "laplace_std": laplace_std}.items()
    }


def _sections(arrays: dict[str, Any], seen: Observations, space: Space) -> list[Section]:
    titles = {"mean": "posterior mean", "std": "posterior spread", "map": "most probable"}
    parts: list[Any] = []
    scalars = {name: field.dofs.item() for name, field in space.fields.items() if field.dofs.size == 1}
    if scalars:
        parts.append(
            Table(
                ["", *titles.values()],
                [[name, *(float(arrays[k].flat[i]) for k in titles)] for name, i in scalars.items()],
            )
        )
    if len(scalars) < len(space.fields):
        parts.append(figures.fields(space, {title: arrays[key].reshape(1, -1) for key, title in titles.items()}))
    columns = seen.values, seen.noise, arrays["predicted_mean"], arrays["predicted_std"]
    rows = [[str(point.round(6).tolist()), *map(float, row)] for point, *row in zip(seen.points, *columns, strict=True)]
    return [
        Section("Input", parts),
        Section("Observations", [Table(["sensor", "observed", "noise", "predicted", "spread"], rows)]),
    ]
