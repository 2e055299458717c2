"""Run by test_distributed.py: a plain Trainer on two ranks, with the strategy that is named."""

import sys

import torch
from pytorch_lightning import Trainer

from lightning_dlrom import DLROM
from lightning_dlrom.training.limits import Limits
from tests.helpers import QUIET, darcy_data

if __name__ == "__main__":
    torch.manual_seed(0)
    model, data = DLROM(40, optimizer=torch.optim.Adam), darcy_data(n_snapshots=130, workers=1)
    mu = data.load().inputs.rows[:20]
    if sys.argv[1] != "ddp_notebook":  # Forked ranks inherit the seed, so there the workers may build the model.
        model.build(data, limits=Limits(steps=10))
    trainer = Trainer(max_steps=10, accelerator="cpu", devices=2, strategy=sys.argv[1], **QUIET)
    trainer.fit(model, data)
    if trainer.is_global_zero:
        value, bound, _ = model.surrogate().predict(torch.from_numpy(mu))
        torch.save({"value": value, "bound": bound, "kernel": model.choices["kernel"].value}, f"{sys.argv[1]}.pt")
