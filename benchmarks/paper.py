"""The first paper's problems at fixed n, and whether the advice on n holds. No figure here is a time."""

import argparse
from dataclasses import replace

import numpy as np
import torch

from benchmarks.common import PROBLEMS, configured, show, timed_fit
from lightning_dlrom.assessment.errors import measure, projection
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.uq import ReducedMap
from lightning_dlrom.uq.laplace import jacobian

CASES = [("darcy", 16), ("rough", 16), ("rough", 128), ("burgers", 16), ("burgers", 64), ("inclusion", 3)]


def errors() -> None:
    """Default fits."""
    rows = []
    for name, n in CASES:
        line, figure = PROBLEMS[name]
        model, data, options = configured(f"{line} --model.latent_dim {n}")
        timed_fit(model, data, options)
        maps = {**model.approximations(), "pod 40": projection(data.load().outputs, 40)}
        tails = data.advise(0.5).tails
        found = [100 * e[figure] for e in measure(data.load(), "test", maps).values()]
        rows.append([name, n, figure, *found, tails.input_slope, tails.output_slope])
    show(
        "paper",
        ["", "n", "figure", "POD %", "autoencoder %", "DL-ROM %", "POD at 40 %", "input slope", "output slope"],
        rows,
    )


def advice() -> None:
    """The autoencoder at the advised n, and the smallest n at which a trained one meets T on validation."""
    rows = []
    for name in ("darcy", "rough", "burgers", "inclusion"):
        _, data, options = configured(PROBLEMS[name][0])
        found: dict[int, tuple[float, float]] = {}

        def trained(n: int, name: str = name, data=data, options=options, found=found) -> tuple[float, float]:
            if n not in found:
                model = configured(f"{PROBLEMS[name][0]} --model.latent_dim {n}")[0]
                model.architecture, model.loss = (
                    Compressed(input_rank=1, local=None),
                    replace(model.loss, rom=0, latent=0),
                )
                timed_fit(model, data, options, max_steps=-1 if name == "inclusion" and n >= 3 else 1200)
                maps = {"ae": model.approximations()["autoencoder"]}
                found[n] = tuple(measure(data.load(), split, maps)["ae"]["normalized"] for split in ("val", "test"))
            return found[n]

        for tolerance in (0.03, 0.01):
            advised = data.advise(tolerance)
            n = advised.latent_dim
            low, high = 0, n
            while trained(n)[0] <= tolerance and high - low > 1:
                middle = (low + 3 * high) // 4 if high - low > 3 else high - 1
                low, high = (low, middle) if trained(middle)[0] <= tolerance else (middle, high)
            smallest = high if trained(n)[0] <= tolerance else f"over {n}"
            guaranteed = advised.candidates["output tail"]
            rows.append(
                [
                    name,
                    tolerance,
                    n,
                    advised.bound,
                    guaranteed,
                    100 * trained(n)[1],
                    trained(n)[1] / tolerance,
                    smallest,
                ]
            )
    show("advice", ["", "T", "advised n", "by", "guaranteed n", "autoencoder %", "over T", "smallest n"], rows)


def floor() -> None:
    """What any smooth autoencoder of Darcy must lose, to first order: the tail of the solution map's Jacobian."""
    model, data, options = configured("darcy --model.latent_dim 48")
    timed_fit(model, data, options, max_steps=100)
    rom, rng = model.surrogate(), np.random.default_rng(0)
    reduced = ReducedMap.of(rom, data.problem.law().sampler(rom.input_space))
    factor = np.linalg.cholesky(reduced.basis @ (rom.output_space.gram @ reduced.basis.T))
    xi = rng.standard_normal((200, reduced.sampler.dimension))
    slopes = [factor.T @ jacobian(reduced.coefficients, point).numpy() for point in torch.from_numpy(xi)]
    values = np.linalg.svdvals(np.array(slopes)) / rom.output_space.norm(reduced.expand(reduced.reduced(xi)))[:, None]
    lost = values * rng.standard_normal((100, *values.shape))
    show("floor", ["n", "relative %"], [[n, 100 * np.linalg.norm(lost[..., n:], axis=2).mean()] for n in (16, 17, 20)])


if __name__ == "__main__":
    parts = {"errors": errors, "advice": advice, "floor": floor}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
