"""What the closed-form kernel says of a set's size. Only the training and validation splits are read."""

import numpy as np
import torch
from torch import Tensor

from lightning_dlrom.assessment.learning import LAST_POINTS, ErrorBySolves
from lightning_dlrom.assessment.scores import terms
from lightning_dlrom.choices import Choices
from lightning_dlrom.models.architectures import Request
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.models.kernel_fit import CrossValidation, KernelFit, best_kernel, level_chart
from lightning_dlrom.models.kernel_tuning import by_gradients
from lightning_dlrom.models.loss import Loss
from lightning_dlrom.models.transforms import kernel_transforms, with_transforms
from lightning_dlrom.nn.dense import Chart
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Indices
from lightning_dlrom.training.limits import NO_TRIALS

# A subset has at least so many snapshots, and at most so many of them tune its kernel.
FEWEST, TUNING = 4, 200


def tuned_kernel(snapshots: Snapshots) -> KernelFit:
    """The kernel of a default fit."""
    request = Request(None, torch.float32, Loss(), NO_TRIALS, False)
    architecture, choices = with_transforms(Compressed(), snapshots, request)
    return best_kernel(snapshots, kernel_transforms(architecture, snapshots, choices), request.dtype, Loss.floor)


def as_relative(score: float, kernel: KernelFit) -> float:
    """A score on a kernel's set as a relative error. A score is that times the solutions' mean size."""
    return score / float(np.hstack(kernel.errors)[1].mean() or 1.0)


def luck(kernel: KernelFit) -> float:
    """By what factor the validation split flatters the kernel, if it is small.

    It is the error over all folds plus its standard error, divided by the error on the validation split.
    """
    errors, norms = np.hstack(kernel.errors)
    errors = terms(errors, norms, Loss.floor)
    on_validation = errors[: len(kernel.errors[0][0])].mean()
    return float((errors.mean() + errors.std() / np.sqrt(len(errors))) / on_validation) if on_validation else 1.0


class _Subsets(CrossValidation):
    """Each fold learns from only `share` of its snapshots."""

    share = 1.0

    def _seen(self, held: Tensor) -> tuple[Indices, Chart]:
        seen = super()._seen(held)[0]
        seen = seen[: round(self.share * len(seen))]
        return seen, level_chart(self._columns[1][seen], self.amplitude)


def error_by_subsets(snapshots: Snapshots, choices: Choices, solves: int) -> ErrorBySolves:
    """The cross-validated error of a kernel on all the training snapshots, on half of them, and so on.

    Args:
        snapshots: The true solves.
        choices: A fit's record, which gives the transforms.
        solves: The size of the set, over all splits.
    """
    transforms = next(kernel_transforms(Compressed(), snapshots, choices))
    # Only a fit that has chosen its reduced map has left the large PODs at hand.
    subsets = _Subsets(snapshots, transforms, torch.float32, Loss.floor, quick="reduced_map" not in choices)
    most, found = int((~subsets.held[0]).sum()), {}
    for subsets.share in 0.5 ** np.arange(LAST_POINTS)[::-1]:
        if subsets.share * most >= FEWEST:
            kernel = subsets.scored(subsets.tuned(by_gradients, TUNING))
            size = round(subsets.share * most * solves / snapshots.count("train"))
            found[size] = as_relative(kernel.score(Loss.floor), kernel)
    found = {size: error for size, error in found.items() if np.isfinite(error)}
    return ErrorBySolves("a kernel on subsets of the true solves", list(found), list(found.values()))
