"""What comes before training: snapshots, and the advice on n."""

import time
from dataclasses import asdict
from pathlib import Path

from lightning_dlrom.assessment.advice import Advice, Measure
from lightning_dlrom.callbacks.tails import log_advice
from lightning_dlrom.data.generated import ProblemDataModule
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.report import write_report
from lightning_dlrom.report.sections import advice_sections, advice_table, percent
from lightning_dlrom.storage import write_json
from lightning_dlrom.workflows.run import Run


def generate(data: ProblemDataModule, run: Run) -> Path:
    """Solve the snapshot set into the cache, and print its path.

    Args:
        data: The problem and how many snapshots.
        run: Where `metrics.json` goes.
    """
    with run.open("generate"):
        start = time.perf_counter()
        store = data.generate()
        indices = store.indices[store.indices < data.n_snapshots]
        metrics = {
            "snapshots": str(store.folder),
            "n_snapshots": len(indices),
            **{f"n_{split}": len(part) for split, part in data.split(indices).items()},
            "n_failed": data.n_snapshots - len(indices),
            "failed_share": 1 - len(indices) / data.n_snapshots,
            "n_solves": data.n_solves,
            "backend": store.about["backend"],
            "seconds": {"generate": time.perf_counter() - start},
        }
        write_json(run.folder / "metrics.json", metrics)
        print(store.folder)
        return store.folder


def advise(data: SnapshotDataModule, run: Run, tolerance: float = 0.01, measure: Measure = "normalized") -> Advice:
    """Give the latent dimension for a tolerance, with no training.

    Args:
        data: The snapshots.
        run: Where `advice.json` and the report go.
        tolerance: The autoencoder's error to aim at, as a fraction.
        measure: The error figure that the tolerance is for.
    """
    with run.open("advise"):
        advice = data.advise(tolerance, measure)
        write_json(run.folder / "advice.json", asdict(advice))
        write_report(run.folder / "report.html", f"{run.name}: latent dimension", advice_sections(advice))
        log_advice(run.loggers, advice)
        slopes = {name: getattr(advice.tails, f"{name.lower()}_slope") for name in ("input", "output", "Jacobian")}
        defined = ", ".join(f"{name} {slope:.2f}" for name, slope in slopes.items() if slope is not None)
        aim = f"a {measure} error of {percent(tolerance)}"
        print(
            f"n = {advice.latent_dim} "
            + (f"for {aim}, by the {advice.bound}." if advice.supported else f"comes closest, but misses {aim}.")
        )
        print(
            f"Tail slopes over n = 1 to 6: {defined or 'none'}.",
            "",
            advice_table(advice),
            "",
            *advice.notes,
            "",
            sep="\n",
        )
        run.announce("advice.json", "report.html")
        return advice
