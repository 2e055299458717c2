"""Run by test_distributed.py, on one or two ranks. Trains each kind of model and saves what each rank holds."""

import sys
from pathlib import Path

import torch

from lightning_dlrom import DLROM, ArrayDataModule, InvertibleOperator, Run
from lightning_dlrom.assessment.errors import measure
from lightning_dlrom.models import plan
from lightning_dlrom.models.compressed import PODNN, Compressed
from lightning_dlrom.models.local import LocalMap
from lightning_dlrom.models.paper import PaperNetworks
from tests.fields_on_domains import on_grid, random_fields
from tests.helpers import bumps

mu, u = bumps(125)  # 13 to test and 13 to validate, which two ranks cannot share evenly


def sgd(parameters):
    return torch.optim.SGD(parameters, 1e-3, momentum=0.5)


def lbfgs(parameters):
    return torch.optim.LBFGS(parameters, max_iter=2, line_search_fn="strong_wolfe")


def paper(optimizer=sgd):
    return DLROM(3, PaperNetworks((9,), (9,), (11,), (0.2,)), optimizer=optimizer)


CASES = {
    "compressed": lambda: DLROM(3, optimizer=sgd),
    "soap": lambda: DLROM(3),
    "pod-nn": lambda: DLROM(5, PODNN(), optimizer=sgd),
    "local": lambda: DLROM(3, Compressed(local=LocalMap(4, 2, 8, 2, (1,))), optimizer=sgd),
    "spectral": lambda: DLROM(8, Compressed(local=LocalMap(4, 2, 8, spectral=2), kernel=False), optimizer=sgd),
    "corrected": lambda: DLROM(8, optimizer=sgd),
    "invertible": lambda: InvertibleOperator(4, reflection=True, linear=True, check=False, optimizer=sgd),
    "full space": paper,
    "lbfgs": lambda: paper(lbfgs),
    "fsdp": paper,
    "fsdp resumed": paper,
}


def main(ranks):
    results = {}
    for name, make in CASES.items():
        torch.manual_seed(0)
        data, model = ArrayDataModule(u, u + 0.1 * u**2, batch_size=16 // ranks), make()
        strategy = "auto" if ranks == 1 else "fsdp" if "fsdp" in name else "ddp"
        resumed = name == "fsdp resumed"
        options = {
            "devices": ranks,
            "strategy": strategy,
            "precision": "64-true",
            "max_steps": 8 + resumed,
            "enable_progress_bar": False,
        }
        run, checkpoint = (
            Run(f"{ranks}", {**options, "val_check_interval": 3}, "disabled"),
            Path(f"{ranks}/{name}.ckpt"),
        )
        trainer = run.trainer(checkpoint=checkpoint)
        trainer.fit(model, data, ckpt_path=f"{ranks}/fsdp.ckpt" if resumed else None)
        tester = Run(f"{ranks}", {**options, "strategy": "auto" if ranks == 1 else "ddp"}, "disabled").trainer()
        results[name] = {
            "last": torch.load(checkpoint, weights_only=True)["callbacks"]["BestWeights"]["last"],
            "held": {key: x for key, x in model.state_dict().items() if not key.startswith("description")},
            "metrics": {**tester.test(model, data, verbose=False)[0], **tester.validate(model, data, verbose=False)[0]},
            "prediction": model.surrogate()(torch.from_numpy(u[:2]), check=False),
        }
    torch.save(results, f"{ranks}/rank{trainer.global_rank}.pt")


def with_trials():
    """Default fits on two ranks with seeds of their own. Only the first runs trials."""
    plan.SECONDS = 4.0
    for strategy in ("ddp", "fsdp"):
        options = {"devices": 2, "strategy": strategy, "enable_progress_bar": False}
        trainer, model = Run("trials", options, "disabled").trainer(), DLROM()
        torch.manual_seed(trainer.global_rank)
        trainer.fit(model, data := on_grid(120, 64))
        found = {
            "choices": {name: choice.value for name, choice in model.choices.items()},
            "steps": (model.steps_taken, model.plan.steps),
            "prediction": model.surrogate()(torch.from_numpy(random_fields(5, 64, seed=1)), check=False),
            "error": measure(data.load(), "test", model.approximations())["rom"]["centered"],
        }
        torch.save(found, f"{strategy}{trainer.global_rank}.pt")


if __name__ == "__main__":
    with_trials() if sys.argv[1] == "trials" else main(int(sys.argv[1]))
