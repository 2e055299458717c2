"""A trained map from inputs to solutions, with an error bound and a check of its inputs."""

import math
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.errors import InputError, TrainingError
from lightning_dlrom.nn.frozen import freeze
from lightning_dlrom.storage import Format, atomic, map_leaves
from lightning_dlrom.surrogate.queries import Queries

if TYPE_CHECKING:
    from lightning_dlrom.spaces import Space

FORMAT = Format("surrogate", 1)


class TrustWarning(UserWarning):
    """A prediction that the surrogate cannot vouch for."""


class Prediction(NamedTuple):
    """What `Surrogate.predict` returns, with one entry for each sample.

    Attributes:
        value: The predicted solution.
        bound: The error, in the output space's norm, is below this with the probability asked for,
            for inputs from the training law. It is infinite where the input is flagged.
        flagged: Whether the input is unlike the training inputs.
    """

    value: Any
    bound: Any
    flagged: Any


class Surrogate(nn.Module):
    """Call it on one sample or a batch, in physical units and in the shape of the training arrays.

    NumPy in gives NumPy out, and a tensor gives a differentiable tensor. Several named inputs may be
    given as a dict. `to`, `double` and `cuda` move all of it.

    Args:
        network: Maps a batch of flat inputs to flat outputs.
        guard: Maps a batch of flat inputs to whether each is flagged.
        info: Plain values and arrays: "method", "latent_dim", "spaces", "origin" and "calibration".
    """

    kind: ClassVar[str] = "forward"

    def __init__(self, network: nn.Module, guard: nn.Module, info: dict[str, Any]) -> None:
        super().__init__()
        self.network, self.guard, self.info = network, guard, info
        self._shapes = tuple(tuple(space["shape"]) for space in info["spaces"])
        self._queries: dict[tuple[bool, int], Queries] = {}
        self.requires_grad_(False).eval()

    @property
    def latent_dim(self) -> int:
        """n: all that the decoder learns of an input passes through this many numbers."""
        return int(self.info["latent_dim"])

    # The spaces need SciPy, which a plain query should not have to import.
    @cached_property
    def input_space(self) -> "Space":
        """The space of inputs."""
        return _space(self.info["spaces"][0])

    @cached_property
    def output_space(self) -> "Space":
        """The space of solutions."""
        return _space(self.info["spaces"][1])

    def forward(self, mu: Any, check: bool = True) -> Any:
        """The predicted solution. Unless `check` is False, an input unlike the training inputs warns."""
        rows, leading = self._flat(mu, 0)
        value, *flags = self._answers(rows, check)
        if check and (flagged := flags[0].tolist().count(True)):
            warnings.warn(
                f"{flagged} of {len(rows)} inputs are unlike the training inputs, so their predictions may be far "
                "off. `predict(mu).flagged` says which; train on such inputs to cover them.",
                TrustWarning,
                stacklevel=4,
            )
        return value.reshape(leading + self._shapes[1])

    def _answers(self, rows: Any, check: bool) -> tuple[Any, ...]:
        """Flat predictions of the rows' kind; if checked, also whether each row is flagged."""
        if isinstance(rows, Tensor):
            value = self.network(rows)
            return value.to(torch.promote_types(value.dtype, rows.dtype)), *([self.guard(rows)] if check else [])
        if (key := (check, rows.itemsize)) not in self._queries:
            self._queries[key] = Queries(self.network, self.guard if check else None, rows, math.prod(self._shapes[1]))
        return self._queries[key](rows)

    # Replays point at the weights' memory, so whatever moves or copies the weights drops them.
    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        self._queries.clear()
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_queries": {}}

    def predict(self, mu: Any, level: float = 0.95) -> Prediction:
        """The prediction, a split-conformal bound on its error at the given level, and a flag."""
        rows, leading = self._flat(mu, 0)
        value, flagged = self._answers(rows, True)
        bound: Any = self._quantile(level) * self.error_scale(torch.as_tensor(value).detach())
        bound = bound if isinstance(rows, Tensor) else bound.numpy()
        bound[flagged] = math.inf
        return Prediction(value.reshape(leading + self._shapes[1]), *(x.reshape(leading)[()] for x in (bound, flagged)))

    def error_scale(self, value: Tensor) -> Tensor:
        """What errors are taken to grow with: the size of each flat prediction, above a floor."""
        return value.double().square().mean(dim=1).sqrt() + float(self.info["calibration"]["floor"])

    def _quantile(self, level: float) -> float:
        if not 0 < level < 1:
            raise InputError(f"level must be between 0 and 1, such as 0.95, not {level}.")
        scores = self.info["calibration"]["scores"]
        rank = math.ceil(level * (len(scores) + 1) - 1e-9)
        if rank > len(scores):
            warnings.warn(
                f"A bound at level {level} needs {math.ceil(level / (1 - level) - 1e-9)} calibration snapshots, and "
                f"this surrogate has {len(scores)}, so the bound is infinite. Ask for a lower level, or fit again "
                "with more snapshots or a larger --data.calibration_fraction.",
                TrustWarning,
                stacklevel=3,
            )
            return math.inf
        return float(scores[rank - 1])

    def on(self, inputs: "Space | None" = None, outputs: "Space | None" = None) -> "Surrogate":
        """This surrogate, taking inputs from and giving outputs on other meshes of the same domain.

        The bound does not cover interpolation, so the result has none until it is calibrated again.
        """
        from lightning_dlrom.nn.sparse import SparseMap
        from lightning_dlrom.spaces.evaluation import transfer

        device = next(self.buffers()).device
        before = [] if inputs is None else [SparseMap(transfer(inputs, self.input_space)).to(device)]
        after = [] if outputs is None else [SparseMap(transfer(self.output_space, outputs)).to(device)]
        info = {
            **self.info,
            "spaces": [(inputs or self.input_space).state(), (outputs or self.output_space).state()],
            "calibration": {**self.info["calibration"], "scores": np.empty(0)},
        }
        return Surrogate(nn.Sequential(*before, self.network, *after), nn.Sequential(*before, self.guard), info)

    def save(self, path: str | Path) -> None:
        """Write one file that `lightning_dlrom.load` reads."""
        if not all(tensor.isfinite().all() for tensor in self.network.state_dict().values()):
            raise TrainingError("The weights are not finite, so no surrogate was written. Lower --model.lr.")
        content = {
            **FORMAT.stamp,
            "kind": self.kind,
            "network": freeze(self.network),
            "guard": freeze(self.guard),
            "info": map_leaves(self.info, np.ndarray, torch.tensor),
        }
        save_tensors(Path(path), map_leaves(content, Tensor, Tensor.cpu))

    def _flat(self, value: Any, side: int) -> tuple[Any, tuple[int, ...]]:
        """A flat batch of floats, as a tensor or an array like the one given, and the batch's own shape."""
        if isinstance(value, dict):
            value = self._joined(value)
        if not isinstance(value, Tensor):
            value = np.asarray(value)
            if value.dtype.kind not in "fiub":
                raise InputError(f"The input must be real numbers, not {value.dtype}.")
            value = np.asarray(value, np.float32 if value.dtype == np.float32 else np.float64, order="C")
            # Torch takes neither read-only arrays nor negative strides, which NumPy allows on an axis of length 1.
            value = value if value.flags.writeable and min(value.strides, default=0) >= 0 else value.copy()
        elif value.is_complex():
            raise InputError("The input must be real numbers, not complex ones.")
        elif not value.is_floating_point():
            value = value.float()
        shape = self._shapes[side]
        leading = _leading(tuple(value.shape), shape)
        return value.reshape(-1, math.prod(shape)), leading

    def _joined(self, named: Mapping[str, Any]) -> Any:
        fields = self.input_space.fields
        if set(named) != set(fields):
            raise InputError(f"The inputs are {list(fields)}, but {list(named)} were given.")
        pieces = []
        for name, field in fields.items():
            piece = named[name] if isinstance(named[name], Tensor) else torch.tensor(np.array(named[name], np.float64))
            if field.dofs.size == 1 and piece.ndim < 2:
                piece = piece[..., None]
            if piece.shape[-1:] != (field.dofs.size,):
                raise InputError(f"Input {name!r} needs {field.dofs.size} values a sample; got {tuple(piece.shape)}.")
            pieces.append(piece)
        batch = torch.broadcast_shapes(*(piece.shape[:-1] for piece in pieces))
        joined = torch.cat([piece.expand(*batch, -1) for piece in pieces], dim=-1)
        return joined if any(isinstance(value, Tensor) for value in named.values()) else joined.numpy()


def _leading(given: tuple[int, ...], sample: tuple[int, ...]) -> tuple[int, ...]:
    """The batch axes of an array of samples."""
    if given[len(given) - len(sample) :] == sample:
        return given[: len(given) - len(sample)]
    # Axes of length 1 carry no order, so they may be added or left out.
    solid = tuple(length for length in sample if length != 1)
    for axes in (0, 1):
        if tuple(length for length in given[axes:] if length != 1) == solid:
            return given[:axes]
    raise InputError(
        f"The input has shape {given}, but this surrogate takes one sample of shape {sample} or a batch of shape "
        f"(N, {', '.join(map(str, sample))}). For another mesh of the same domain, use its `on` method."
    )


def _space(state: dict[str, Any]) -> "Space":
    from lightning_dlrom.spaces import Space

    return Space.from_state(state)


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    """`torch.save`, atomically."""
    with atomic(path) as partial, partial.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # Torch's writer hides a full disk behind an error of its own.
            raise error.__context__ or error from None
