"""Statistics and inversion on Darcy against sampling the solver; coverage of intervals; the input guard."""

import argparse
import tempfile
import time

import numpy as np
import torch
from scipy.stats import norm

from benchmarks.common import configured, show, timed_fit
from lightning_dlrom.fields import Exponential, GaussianField, draw
from lightning_dlrom.spaces.evaluation import evaluation
from lightning_dlrom.uq import Likelihood, ReducedMap, exceedance, infer, mean, propagate
from lightning_dlrom.uq.chains import Chains
from lightning_dlrom.uq.diagnostics import diagnose
from lightning_dlrom.uq.laplace import Laplace, Mixture

EMBEDDED = "darcy --data.backend embedded --data.teacher none"
TOLERANCE = 1e-3


def mean_field() -> None:
    """All from nothing, with every core. The baselines' times are extrapolated from their measured variances."""
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        model, data, options = configured(f"{EMBEDDED} --data.n_snapshots 500 --data.cache_dir {cache}")
        with data.solver() as pool:
            timed_fit(model, data, options, max_steps=400)
            space = pool.output_space
            reduced = ReducedMap.of(model.surrogate(), data.problem.law().sampler(pool.input_space))
            found = propagate(pool, reduced, space, tolerance=TOLERANCE)
            ours = time.perf_counter() - start

            rng, each, start = np.random.default_rng(1), 4096, time.perf_counter()
            replicates, variances = [], []
            for _ in range(8):
                u = np.concatenate([pool(reduced.inputs(xi)) for xi in reduced.points(each, rng)])
                replicates.append(u.mean(axis=0))
                variances.append(u.var(axis=0))
            per_solve = (time.perf_counter() - start) / (8 * each)
    size = space.norm(np.mean(replicates, axis=0)[None])[0]
    spreads = [np.sqrt(np.mean(variances, axis=0)), np.std(replicates, axis=0, ddof=1)]
    plain, quasi = (space.norm(np.array(spreads)) / size / TOLERANCE) ** [2, 1] * [1, each]
    gap = space.norm((found.mean.value - np.mean(replicates, axis=0))[None])[0] / size
    rows = [
        [name, round(n), t, t / ours]
        for name, n, t in [
            ("ours", 500 + found.n_solves, ours),
            ("Monte Carlo", plain, plain * per_solve),
            ("Sobol points, at a rate of 1/N", quasi, quasi * per_solve),
        ]
    ]
    show("mean field", ["", "solves", "seconds", "ratio"], rows)
    print(f"standard error {found.relative_stderr:.2e}; distance from the mean of {8 * each} Sobol solves {gap:.2e}")


def coverage() -> None:
    """Darcy on a 6 × 6 mesh, for the solution's peak. The truth is from 2¹⁸ solves, which the repeats draw from."""
    model, data, options = configured(f"{EMBEDDED} --problem.cells 6 --data.n_snapshots 200 --model.latent_dim 4")
    timed_fit(model, data, options, max_steps=200)
    rom, solver = model.surrogate(), data.problem.solver("embedded")
    reduced = ReducedMap.of(rom, data.problem.law().sampler(solver.input_space))
    xi = np.concatenate(list(reduced.points(2**18, np.random.default_rng(0))))
    true, good = (
        np.array([solver(mu).max() for mu in reduced.inputs(xi)]),
        reduced.expand(reduced.reduced(xi)).max(axis=1),
    )
    # The bad one has the wrong scale, a bias, and depends on a mode that matters little.
    surrogates = {"trained": good, "bad": 0.5 * good**0.8 + 0.2 + 0.1 * norm.cdf(xi[:, 4])}
    thresholds, rows = np.quantile(true, [0.99, 0.999]), []
    for name, cheap in surrogates.items():
        hits = []
        for seed in range(2000):
            rng = np.random.default_rng(seed)
            few, many = rng.integers(len(true), size=200), cheap[rng.integers(len(true), size=(16, 2048))]
            found = [mean(true[few], cheap[few], many.mean(axis=1))]
            found += [exceedance(true[few], cheap[few], many.ravel(), t) for t in thresholds]
            hits.append([e.low <= x <= e.high for e, x in zip(found, [true.mean(), 0.01, 0.001], strict=True)])
        rows.append([name, 100 * np.mean(np.abs(cheap - true) / true), *(100 * np.mean(hits, axis=0))])
    show("coverage", ["surrogate", "its error %", "mean %", "p = 0.01 %", "p = 0.001 %"], rows)


def inversion() -> None:
    """25 sensors with 1% noise, and first the guard and the conformal bound of the same default surrogate."""
    model, data, options = configured(EMBEDDED)
    timed_fit(model, data, options)
    rom = model.surrogate()
    with data.solver() as pool:
        samplers = [GaussianField(kernel).sampler(pool.input_space) for kernel in (None, Exponential())]
        own, rough = (draw(sampler, 77, range(4000)) for sampler in samplers)
        found = rom.predict(own)
        covered = np.mean(pool.output_space.norm(found.value - pool(own)) <= found.bound)
        show(
            "guard",
            ["own law flagged %", "rough flagged %", "95% bound covers %"],
            [[100 * found.flagged.mean(), 100 * rom.predict(rough).flagged.mean(), 100 * covered]],
        )

        axis, reduced = np.linspace(0.1, 0.9, 5), ReducedMap.of(rom, samplers[0])
        matrix = evaluation(pool.output_space.field(), np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2))[0]
        clean, dimension = matrix @ pool(own[:1])[0], samplers[0].dimension
        likelihood = Likelihood(clean * (1 + 0.01 * np.random.default_rng(0).normal(size=25)), 0.01 * clean)

        def true(xi: torch.Tensor) -> np.ndarray:
            return pool(reduced.inputs(xi.numpy())) @ matrix.T

        runs = {}
        for name, exact in (("surrogate", False), ("delayed acceptance", True)):
            start = time.perf_counter()
            posterior = infer(
                reduced.observed(matrix), likelihood, dimension, true, exact, chains=32 if exact else None
            )
            runs[name] = posterior.draws, time.perf_counter() - start
        # The solver's chains are given the surrogate's Laplace approximation and a start in it, free of charge.
        fitted, generator = posterior.laplace, torch.Generator().manual_seed(1)
        for name, reference in (
            ("solver, about the Laplace approximation", fitted),
            ("solver, plain pCN", Laplace.prior(dimension)),
        ):
            start, white = time.perf_counter(), torch.randn(32, dimension, dtype=torch.float64, generator=generator)
            chains = Chains(likelihood.residual(true), Mixture.single(reference), fitted.colour(white), generator)
            chains.step_size = 0.5 if reference is fitted else 0.005
            chains.tune(200)
            draws = torch.stack([(chains.step(), chains.xi)[1] for _ in range(1500)], dim=1).numpy()
            runs[name] = draws, time.perf_counter() - start
    baseline, rows = runs["solver, about the Laplace approximation"][0][..., :10], []
    for name, (draws, seconds) in runs.items():
        rhat, ess = diagnose(draws, fitted)
        # Chains are independent, so the spread of their means gives the Monte Carlo error.
        means = [x.mean(axis=1) for x in (draws[..., :10], baseline)]
        z = (means[0].mean(axis=0) - means[1].mean(axis=0)) / np.sqrt(
            sum(m.var(axis=0, ddof=1) / len(m) for m in means)
        )
        rows.append([name, seconds, rhat, ess, ess / seconds, np.abs(z).max()])
    show("inversion", ["chains on", "seconds", "R-hat", "ESS", "ESS/s", "largest z of 10 means"], rows)


if __name__ == "__main__":
    parts = {"mean": mean_field, "coverage": coverage, "inversion": inversion}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
