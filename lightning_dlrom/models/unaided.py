"""What a default fit would reach on true solves alone. A teacher has to beat that."""

import torch

from lightning_dlrom.models.architectures import Request
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.models.loss import Loss
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.training.limits import NO_TRIALS, Limits

# A network that has won its trials is expected to end with this share of its error in them.
AFTER_TRAINING = 0.6


def unaided_error(snapshots: Snapshots, with_networks: bool) -> float:
    """The held-out score of the closed-form kernel, or of the best network if that is lower."""
    loss = Loss()
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(0)  # The fit then starts alike, whether its labels were stored or not.
        request = Request(None, torch.float32, loss, Limits() if with_networks else NO_TRIALS, False)
        prepared = Compressed().search(snapshots, request)
    assert prepared.kernel is not None
    trials = prepared.choices["trials"].value if "trials" in prepared.choices else {}
    networks = [AFTER_TRAINING * x for name, x in trials.items() if name != "kernel" and isinstance(x, float)]
    return min([prepared.kernel.score(loss.floor), *networks])
