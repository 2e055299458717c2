"""Error figures that do not depend on how the samples were batched."""

import torch
from torch import Tensor
from torchmetrics import Metric

# Solutions that differ by less than this share of their size are constant, as far as float64 can tell.
ROUND_OFF = 1e-14


class FieldErrors(Metric):
    """Four summaries of the error norms ‖e‖ of a set of samples.

    `mean` is the mean of ‖e‖; `relative` the mean of ‖e‖/‖u‖ over nonzero u; `normalized` is
    mean ‖e‖ / mean ‖u‖; and `centered` is mean ‖e‖ / mean ‖u − ū‖. A ratio with nothing to divide
    by is NaN.

    >>> errors = FieldErrors()
    >>> errors.update(torch.tensor([1.0, 1.0]), torch.tensor([4.0, 0.0]), torch.tensor([2.0, 2.0]))
    >>> {name: float(value) for name, value in errors.compute().items()}
    {'mean': 1.0, 'relative': 0.25, 'normalized': 0.5, 'centered': 0.5}
    """

    higher_is_better = False
    full_state_update = False
    sums: Tensor

    def __init__(self, sync_on_compute: bool = True) -> None:
        super().__init__(sync_on_compute=sync_on_compute)
        self.add_state("sums", torch.zeros(6, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, error: Tensor, norm: Tensor, deviation: Tensor) -> None:
        """Add samples, given ‖e‖, ‖u‖ and ‖u − ū‖ of each."""
        error, norm, deviation = (x.detach().to(self.sums) for x in (error, norm, deviation))
        nonzero = norm > 0
        ratio = torch.where(nonzero, error / norm, 0.0)
        self.sums += torch.stack([error, ratio, norm, deviation, nonzero, torch.ones_like(error)]).sum(dim=1)

    def compute(self) -> dict[str, Tensor]:
        """The four figures."""
        error, ratio, norm, deviation, nonzero, count = self.sums
        return {
            "mean": error / count,
            "relative": ratio / nonzero,
            "normalized": torch.where(norm > 0, error / norm, torch.nan),
            "centered": torch.where(deviation > ROUND_OFF * norm, error / deviation, torch.nan),
        }
