"""Kills `fit` with SIGKILL at random points, and checks that running it again gives the uninterrupted result."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from lightning_dlrom import load
from lightning_dlrom.data.store import Store

FIT = (
    "-m recipes.darcy fit --problem.cells 12 --data.n_snapshots 6000 --data.backend embedded --data.workers 1 "
    "--data.symmetries false --model.latent_dim 4 --trainer.max_epochs 40 --model.architecture.local null "
    "--data.cache_dir cache --run_dir run --wandb disabled"
)
# What shows that a phase has begun, and the most seconds to wait after that.
PHASES = {
    "generation": ("cache/*/samples-*.h5", 0.3),
    "training": ("run/checkpoints/last.ckpt", 0.5),
    "saving": ("run/*surrogate.pt", 0.05),
}


def _start(folder: Path) -> "subprocess.Popen[bytes]":
    folder.mkdir(exist_ok=True)
    return subprocess.Popen(
        [sys.executable, *FIT.split()], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )


def _result(folder: Path) -> tuple[bytes, object]:
    process = _start(folder)
    errors = process.communicate()[1]
    if process.returncode:
        raise RuntimeError(errors.decode()[-2000:])
    load(folder / "run/surrogate.pt")
    (store,) = map(Store, folder.glob("cache/*/set.h5"))
    samples = b"".join(store.read(key, np.arange(6000)).tobytes() for key in ("inputs", "outputs"))
    return samples, json.loads((folder / "run/metrics.json").read_text())["errors"]


def soak(root: Path, rounds: int, seed: int = 0) -> int:
    """Returns the number of rounds, all of which were killed and then recovered. Raises otherwise."""
    rng, expected = random.Random(seed), _result(root / "uninterrupted")
    for number in range(rounds):
        folder, (phase, (sign, longest)) = root / f"round-{number}", list(PHASES.items())[number % len(PHASES)]
        process = _start(folder)
        while process.poll() is None and not any(folder.glob(sign)):
            time.sleep(0.002)
        time.sleep(rng.uniform(0, longest))
        process.kill()
        process.communicate()
        finished = {path: path.stat().st_mtime_ns for path in folder.glob("cache/*/samples-*.h5")}
        if process.returncode != -9:
            raise RuntimeError(f"Round {number} ended with {process.returncode} before it could be killed in {phase}.")
        if _result(folder) != expected or any(path.stat().st_mtime_ns != at for path, at in finished.items()):
            raise RuntimeError(f"Round {number}, killed in {phase}, lost a chunk or gave another result.")
        print(f"round {number}: killed in {phase} with {len(finished)} chunks stored; recovered exactly", flush=True)
    return rounds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), parser.parse_args().rounds)
