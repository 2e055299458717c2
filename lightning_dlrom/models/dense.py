"""The reduced map for any data: a small dense network on the input's leading modes."""

from dataclasses import dataclass

from lightning_dlrom.choices import Choice
from lightning_dlrom.models.autoencoder import LARGE_LATENT, follows_parameters
from lightning_dlrom.models.family import Family, ReducedMap, Task
from lightning_dlrom.models.features import from_least_squares, has_ample_samples
from lightning_dlrom.models.plan import Plan

# All of these were set on the validation splits of the shipped recipes.
NARROW, WIDE, WIDEST = 64, 128, 160
WIDEST_FROM = 96  # n; the last hidden layer must be wider than the n values that it has to span
STEPS_PER_SAMPLE, FEWEST_STEPS = 6, 1500
MOST_STEPS_IF_AMPLE, MOST_STEPS_IF_SCARCE = 6000, 5000
BATCH, LARGE_BATCH, LARGE_BATCH_FROM = 128, 256, 8000
DECAY_IF_SCARCE = 0.1
# Below this many weights, a second thread was timed to gain nothing.
SMALL_NETWORKS = 80_000
# The seconds that a training step takes on two cores: at least, and for each weight.
LEAST_SECONDS, WEIGHT_SECONDS = 1.8e-3, 4.5e-8


@dataclass
class Dense(Family):
    """φ(μ) = Ax + b + MLP(x), for the features x of μ. It starts as the ridge regression Ax + b."""

    name = "dense"

    def build(self, task: Task) -> ReducedMap:
        transform, features = task.features()
        count, ample = task.inputs.n_augmented, has_ample_samples(task.inputs, features.size)
        widths = [task.width or _width(task, ample)] * task.depth
        network = from_least_squares(features, task.targets, features.size, task.latent_dim, widths)
        most_steps = MOST_STEPS_IF_AMPLE if ample else MOST_STEPS_IF_SCARCE
        size = task.autoencoder_size + sum(p.numel() for p in network.parameters())
        plan = Plan(
            steps=min(most_steps, max(FEWEST_STEPS, STEPS_PER_SAMPLE * count)),
            batch_size=LARGE_BATCH if count > LARGE_BATCH_FROM else BATCH,
            weight_decay=0.0 if ample else DECAY_IF_SCARCE,
            single_thread=size < SMALL_NETWORKS,
            step_seconds=LEAST_SECONDS + WEIGHT_SECONDS * size,
            kernel_features=features.size,
            reason=f"for a dense map of {features.size} features on {count} samples",
        )
        return ReducedMap(transform, network, plan)


def _width(task: Task, ample: bool) -> int:
    n = task.latent_dim
    if n >= LARGE_LATENT:
        width, why = WIDEST if n >= WIDEST_FROM else WIDE, f"the last layer must span {n} latent numbers"
    elif ample or follows_parameters(task.snapshots, n):
        width, why = NARROW, "there are few features for the samples"
    else:
        width, why = WIDE, "there are many features for the samples"
    task.choices["width"] = Choice(width, why, "--model.architecture.width")
    return width
