"""The law of a surrogate's inputs, which it keeps so that no recipe is needed to draw from it."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dlrom.errors import InputError
from lightning_dlrom.storage.frozen import freeze, thaw
from lightning_dlrom.surrogate.samples import Samples, vectors

# A matrix of a sampler with more entries than this is stored in 32 bits.
LARGE = 2**17
# The terms of a large series after so many are stored in 8 bits. That adds noise of about 1% of their own size.
EXACT_TERMS = 256
# Samples that are drawn at once. A rough field takes thirty numbers for each dof on the way.
BLOCK_ROWS = 256


class InputLaw:
    """The distribution that a surrogate's training inputs were drawn from, as a map of standard normal numbers ξ.

    A uniform parameter is low + (high − low) Φ(ξ), with Φ the normal distribution function. A Gaussian field is
    mean + Σᵢ √λᵢ ξᵢ φᵢ, with its Karhunen-Loève modes φᵢ from the largest variance λᵢ down. Get it as `rom.law`.
    """

    def __init__(self, stored: dict[str, Any], inputs: Samples) -> None:
        self._stored, self._inputs = stored, inputs

    @property
    def dimension(self) -> int:
        """How many standard normal numbers make one input."""
        return int(self._stored["attributes"]["dimension"])

    @property
    def labels(self) -> list[str]:
        """A name for each of those numbers, such as "load" or "k, mode 2"."""
        names = list(self._inputs.state["fields"])
        return names if len(names) == self.dimension == 1 else list(self.sampler.labels())

    @cached_property
    def sampler(self) -> Any:
        """The torch module from rows of ξ to flat inputs, in float64, as `uq.ReducedMap.of` takes it."""
        return thaw(_with_buffers(self._stored, _expanded))

    def sample(
        self, count: int | None = None, seed: int | np.random.Generator | None = None, named: bool = False
    ) -> Any:
        """New inputs. No seed repeats the training inputs.

        Args:
            count: How many; None for one, without a batch axis.
            seed: Fixes the result.
            named: As for `from_normal`.

        Returns:
            A NumPy array of shape (count, *input shape).
        """
        if count is not None and not (isinstance(count, int | np.integer) and count >= 0):
            raise InputError(f"count must be a whole number of samples, not {count!r}.")
        # The plain stream of a seed starts with that seed's first snapshot.
        [rng] = np.random.default_rng(seed).spawn(1)
        return self.from_normal(
            rng.standard_normal(self.dimension if count is None else (count, self.dimension)), named
        )

    def from_normal(self, xi: Any, named: bool = False) -> Any:
        """The inputs that belong to some values of ξ. If those are standard normal, the inputs follow the law.

        Args:
            xi: Of shape (*batch, dimension). A tensor gives a differentiable tensor.
            named: Give a dict, with a number or a flat field for each name. A surrogate takes that too.

        Returns:
            Float64 inputs of shape (*batch, *input shape).
        """
        rows, leading = vectors(xi, self.dimension, "standard normal numbers")
        wide = torch.as_tensor(rows).double()
        if next(self.sampler.buffers()).device != wide.device:
            self.sampler.to(wide.device)
        inputs = torch.cat([self.sampler(block) for block in wide.split(BLOCK_ROWS)])
        as_given = self._inputs.named if named else self._inputs.shaped
        return as_given(inputs if isinstance(rows, Tensor) else inputs.numpy(force=True), leading)


def stored_law(sampler: Any) -> dict[str, Any]:
    """A sampler as small plain data. Raises an InputError if it holds layers of the user's own."""
    frozen = freeze(sampler)
    thaw(frozen)
    return _with_buffers(frozen, _shrunk)


def _with_buffers(frozen: dict[str, Any], change: Any) -> dict[str, Any]:
    """A frozen module with change(name, buffer) in place of each buffer, in its children too."""
    return {
        **frozen,
        "buffers": {name: change(name, buffer) for name, buffer in frozen["buffers"].items()},
        "children": {name: child and _with_buffers(child, change) for name, child in frozen["children"].items()},
    }


def _shrunk(name: str, buffer: Tensor | None) -> Any:
    """A large matrix in fewer bits. The series of a rough field has as many terms as dofs: 134 MB for 4096."""
    if buffer is None or buffer.ndim != 2 or buffer.numel() <= LARGE:
        return buffer
    if not buffer.is_floating_point():
        return {"whole": buffer.int()}
    # Each row has its own unit, so that nothing overflows.
    units = buffer.abs().amax(dim=1, keepdim=True).clamp_min(torch.finfo(buffer.dtype).tiny)
    exact, rows = EXACT_TERMS if name == "terms" else len(buffer), buffer / units
    return {"units": units, "first": rows[:exact].float(), "rest": (127 * rows[exact:]).round().to(torch.int8)}


def _expanded(name: str, buffer: Any) -> Any:
    if not isinstance(buffer, dict):
        return buffer
    if "whole" in buffer:
        return buffer["whole"].long()
    return torch.cat([buffer["first"].double(), buffer["rest"].double().div_(127)]).mul_(buffer["units"])
