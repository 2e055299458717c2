"""A trained map from inputs to solutions, with an error bound and a check of its inputs."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.errors import InputError, TrainingError
from lightning_dlrom.storage import Format, map_leaves
from lightning_dlrom.storage.frozen import freeze, thaw
from lightning_dlrom.surrogate.bounds import DEFAULT_LEVEL, Calibration, Prediction, cases_needed
from lightning_dlrom.surrogate.names import order_of, training_names
from lightning_dlrom.surrogate.queries import Queries, Scales
from lightning_dlrom.surrogate.saving import agree, answers, save_tensors
from lightning_dlrom.surrogate.times import Interpolation

if TYPE_CHECKING:
    from lightning_dlrom.spaces import Space

FORMAT = Format("surrogate", 3)


class TrustWarning(UserWarning):
    """A prediction that the surrogate cannot vouch for."""


class Surrogate(nn.Module):
    """Call it on one sample or a batch, in physical units and in the shape of the training arrays.

    NumPy in gives NumPy out, and a tensor gives a differentiable tensor. Several named inputs may be
    given as a dict or a data frame. Points that were masked in training are ignored in an input, and NaN in a
    solution. `to`, `double` and `cuda` move all of it.

    Args:
        network: Maps a batch of flat inputs to flat outputs.
        guard: Maps a batch of flat inputs to whether each is flagged.
        info: Plain values and arrays: "method", "latent_dim", "spaces", "origin" and "calibration".
        error_scale: Maps flat inputs and their predictions to what each bound is a multiple of; None if there is none.
        derived: The surrogates of derived outputs, by name.
    """

    kind: ClassVar[str] = "forward"

    def __init__(
        self,
        network: nn.Module,
        guard: nn.Module,
        info: dict[str, Any],
        error_scale: nn.Module | None = None,
        derived: Mapping[str, "Surrogate"] | None = None,
    ) -> None:
        super().__init__()
        self.network, self.guard, self.info, self.error_scale = network, guard, info, error_scale
        self._shapes = tuple(tuple(space["shape"]) for space in info["spaces"])
        self._queries: dict[Hashable, Callable[..., Any]] = {}
        # A ModuleDict would refuse names such as "values" or "u.x".
        self._derived_names, self._derived = list(derived or {}), nn.ModuleList((derived or {}).values())
        self.requires_grad_(False).eval()

    @property
    def derived(self) -> Mapping[str, "Surrogate"]:
        """The `Surrogate` of each derived output by name, with a bound of its own."""
        return _Derived(zip(self._derived_names, self._derived, strict=True))

    @property
    def latent_dim(self) -> int:
        """n: all that the decoder learns of an input passes through this many numbers."""
        return int(self.info["latent_dim"])

    @property
    def calibration(self) -> Calibration:
        """The held-out scores behind the bounds."""
        return Calibration(**self.info["calibration"])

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
        return self._as_given(self._checked_answers(rows, check, stacklevel=5), leading)

    def at(self, mu: Any, t: Any, check: bool = True) -> Any:
        """The predicted state at any time within the range of the saved ones, by a spline through the saved states.

        Args:
            mu: One sample or a batch.
            t: A time, or an array of times. If it or `mu` is a tensor, the result is one, differentiable in both.
            check: As for a plain call.

        Returns:
            States with the axes of the batch, then those of `t`, then those of one state.
        """
        interpolation, (rows, leading) = self._interpolation, self._flat(mu, 0)
        value = self._checked_answers(rows, check, stacklevel=3)
        t = t if isinstance(t, Tensor) else np.array(t, np.float64)
        if isinstance(value, Tensor) or isinstance(t, Tensor):
            device = value.device if isinstance(value, Tensor) else t.device
            value, t = torch.as_tensor(value, device=device), torch.as_tensor(t, device=device).double()
        return interpolation(value, t.reshape(-1)).reshape(leading + tuple(t.shape) + interpolation.shape)[()]

    @cached_property
    def _interpolation(self) -> Interpolation:
        return Interpolation(self.info["spaces"][1], (self.info.get("between_times") or {}).get("degree"))

    def _checked_answers(self, rows: Any, check: bool, stacklevel: int) -> Any:
        value, *flags = self._answers(rows, check)
        if check and (flagged := flags[0].tolist().count(True)):
            warnings.warn(
                f"{flagged} of {len(rows)} inputs are unlike the training inputs, so their predictions may be far "
                "off. `predict(mu).flagged` says which; train on such inputs to cover them.",
                TrustWarning,
                stacklevel=stacklevel,
            )
        return value

    def _as_given(self, rows: Any, leading: tuple[int, ...], side: int = 1) -> Any:
        """The inverse of `_flat`: samples in their shape, and NaN at masked points. An array is changed in place."""
        if (masked := self.info["spaces"][side].get("masked")) is not None:
            rows = rows.clone() if isinstance(rows, Tensor) else rows
            rows[:, masked] = math.nan
        shape = leading + self._shapes[side]
        return rows.reshape(shape) if shape else rows[0, 0]

    def _filled(self, rows: Any, side: int) -> Any:
        """Flat inputs or solutions as the network knows them: each masked point has the value of its stand-in."""
        space = self.info["spaces"][side]
        if "masked" in space:
            rows = rows.clone() if isinstance(rows, Tensor) else rows.copy()
            rows[:, space["masked"]] = rows[:, space["stand_ins"]]
        return rows

    def _answers(self, rows: Any, check: bool) -> tuple[Any, ...]:
        """Flat predictions of the rows' kind; if checked, also whether each row is flagged."""
        if isinstance(rows, Tensor):
            value = self.network(rows)
            return value.to(torch.promote_types(value.dtype, rows.dtype)), *(
                [self.guard(rows.detach())] if check else []
            )
        if (key := (check, rows.itemsize)) not in self._queries:
            self._queries[key] = Queries(self.network, self.guard if check else None, rows, math.prod(self._shapes[1]))
        return self._queries[key](rows)

    # Replays point at the weights' memory, so whatever moves or copies the weights drops them.
    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        self._queries.clear()
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_queries": {}}

    def predict(self, mu: Any, level: float = DEFAULT_LEVEL) -> Prediction:
        """The prediction, conformal bounds on its error, and a flag.

        Args:
            mu: One sample or a batch.
            level: The probability with which each bound holds, for inputs from the training law.

        Returns:
            `value, bound, flagged`, with a bound for each field in its attribute `field_bounds`.
        """
        rows, leading = self._flat(mu, 0)
        quantiles = self._quantiles(level)
        value, flagged = self._answers(rows, True)
        bounds = self._bounds(rows, value, quantiles)
        bounds[flagged] = math.inf
        whole, *parts = (bound.reshape(leading)[()] for bound in bounds.T)
        prediction = Prediction(self._as_given(value, leading), whole, flagged.reshape(leading)[()])
        # With no bounds of their own, fields take that of the whole output, whose error is no smaller than theirs.
        names = self.info["spaces"][1]["fields"]
        prediction.field_bounds = dict(zip(names, parts or [whole] * len(names), strict=True))
        return prediction

    def _bounds(self, rows: Any, value: Any, quantiles: Any) -> Any:
        """Quantile × error scale, of the rows' kind and with a column for each bound. NaN becomes infinite."""
        if self.error_scale is None:
            none = np.full((len(rows), 1), math.inf)
            return torch.from_numpy(none).to(value.device) if isinstance(rows, Tensor) else none
        if (key := (Scales, rows.dtype)) not in self._queries:
            self._queries[key] = Scales(self.error_scale, next(self.buffers()).device, rows, value)
        scales = self._queries[key](rows, value)
        if isinstance(scales, Tensor):
            return (scales * torch.from_numpy(quantiles).to(scales.device)).nan_to_num(math.inf, math.inf)
        with np.errstate(invalid="ignore", over="ignore"):
            return np.fmin(scales * quantiles, math.inf)

    def _quantiles(self, level: float) -> Any:
        if not 0 < level < 1:
            raise InputError(f"level must be between 0 and 1, such as 0.95, not {level}.")
        calibration = self.calibration
        if not calibration.supports(level):
            remedy = (
                f"Ask for level={calibration.highest_level} or less, or fit again with more snapshots or a larger "
                "--data.calibration_fraction."
                if calibration.n_cases
                else "Fit again with more snapshots; or, if it comes from `on`, take the bound on the training mesh."
            )
            warnings.warn(
                f"A bound at level {level} needs {cases_needed(level)} held-out cases, and this surrogate has "
                f"{calibration.n_cases}, so the bound is infinite. {remedy}",
                TrustWarning,
                stacklevel=3,
            )
        return calibration.quantiles(level)

    def on(self, inputs: "Space | None" = None, outputs: "Space | None" = None) -> "Surrogate":
        """This surrogate, taking inputs from and giving outputs on other meshes of the same domain.

        The bound does not cover interpolation, so the result has none. Derived outputs stay on their own meshes.
        """
        from lightning_dlrom.nn.sparse import SparseMap
        from lightning_dlrom.spaces.evaluation import transfer

        device = next(self.buffers()).device
        before = [] if inputs is None else [SparseMap(transfer(inputs, self.input_space)).to(device)]
        after = []
        if outputs is not None:
            matrix = transfer(self.output_space, outputs)
            after, outputs = [SparseMap(matrix).to(device)], _masked_like(self.output_space, matrix, outputs)
        if inputs is not None and self.input_space.masked is not None:
            inputs = _masked_like(self.input_space, transfer(self.input_space, inputs), inputs)
        info = {
            **self.info,
            "spaces": [(inputs or self.input_space).state(), (outputs or self.output_space).state()],
            "calibration": Calibration.empty()._asdict(),
        }
        network, guard = nn.Sequential(*before, self.network, *after), nn.Sequential(*before, self.guard)
        derived = {name: one.on(inputs) if before else one for name, one in self.derived.items()}
        return Surrogate(network, guard, info, derived=derived)

    def save(self, path: str | Path) -> None:
        """Write one file that `lightning_dlrom.load` reads, unless it would not load and answer as this does."""
        if not all(tensor.isfinite().all() for tensor in self.network.state_dict().values()):
            raise TrainingError("The weights are not finite, so no surrogate was written. Lower --model.lr.")
        size, probes = math.prod(self._shapes[0]), self.info.get("probes")
        if probes is None or probes.shape[1] != size:
            probes = 1 + np.sin(np.arange(2.0 * size)).reshape(2, size) / 2  # Positive, in case logarithms are taken.
        expected = answers(self.network, probes)

        def check(loaded: dict[str, Any]) -> None:
            try:
                network = thaw(loaded["network"], [type(module) for module in self.network.modules()]).eval()
                cause = None if agree(answers(network, probes), expected) else "it gives other values"
            except Exception as error:  # A user's `forward` may raise anything.
                cause = str(error).rstrip(".")
            if cause is not None:
                raise TrainingError(
                    f"The surrogate would not work once loaded ({cause}), so nothing was written. All that its "
                    "layers use must be in attributes that are numbers, text, lists, tensors or modules."
                )

        content = {**FORMAT.stamp, "kind": self.kind, "network": freeze(self.network), **self.trust()}
        content["check"] = {"inputs": probes, "answers": expected}
        save_tensors(Path(path), map_leaves(map_leaves(content, np.ndarray, torch.tensor), Tensor, Tensor.cpu), check)

    def trust(self) -> dict[str, Any]:
        """All of this surrogate but its network, as plain values, arrays and tensors."""
        scale = None if self.error_scale is None else freeze(self.error_scale)
        derived = frozen_derived(self.derived, self.network)
        return {"guard": freeze(self.guard), "error_scale": scale, "info": self.info, "derived": derived}

    @classmethod
    def around(cls, network: nn.Module, trust: dict[str, Any], classes: Iterable[type[nn.Module]] = ()) -> Self:
        """The surrogate of a network, from what `trust` gave for that very network, and any of the user's classes."""
        guard, derived = thaw(trust["guard"]), {}
        for name, frozen in trust.get("derived", {}).items():
            own = thaw(frozen["network"], classes)
            own = nn.Sequential(network, own) if frozen["reads_solution"] else own
            info = {**frozen["info"], "spaces": [trust["info"]["spaces"][0], frozen["space"]]}
            derived[name] = Surrogate(own, guard, info, _error_scale(frozen))
        return cls(network, guard, dict(trust["info"]), _error_scale(trust), derived)

    def _flat(self, value: Any, side: int) -> tuple[Any, tuple[int, ...]]:
        """A flat batch of floats, as a tensor or an array like the one given, and the batch's own shape."""
        if isinstance(value, dict):
            value = self._joined(value)
        if type(value) is not np.ndarray and not isinstance(value, Tensor):
            value = self._as_array(value, side)
        if not isinstance(value, Tensor):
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
        return self._filled(value.reshape(-1, math.prod(shape)), side), leading

    def _as_array(self, value: Any, side: int) -> Any:
        """An array from a list, from a masked array, or from a data frame by the names of its columns."""
        given = list(getattr(value, "columns", ())) if side == 0 else []
        if given and all(isinstance(name, str) for name in given) and (wanted := training_names(self.info)):
            return np.asarray(value)[:, order_of(wanted, given, "The input")]
        return np.asarray(value.astype(float).filled(np.nan) if hasattr(value, "filled") else value)

    def _joined(self, named: Mapping[str, Any]) -> Any:
        fields = self.input_space.fields
        values, order = list(named.values()), order_of(list(fields), list(map(str, named)), "The input")
        pieces = []
        for (name, field), place in zip(fields.items(), order, strict=True):
            piece = values[place]
            piece = piece if isinstance(piece, Tensor) else torch.tensor(np.array(piece, np.float64))
            if field.dofs.size == 1 and piece.ndim < 2:
                piece = piece[..., None]
            if piece.shape[-1:] != (field.dofs.size,):
                raise InputError(f"Input {name!r} needs {field.dofs.size} values a sample; got {tuple(piece.shape)}.")
            pieces.append(piece)
        batch = torch.broadcast_shapes(*(piece.shape[:-1] for piece in pieces))
        joined = torch.cat([piece.expand(*batch, -1) for piece in pieces], dim=-1)
        return joined if any(isinstance(value, Tensor) for value in named.values()) else joined.numpy()


class _Derived(dict[str, Any]):
    def __missing__(self, name: str) -> Surrogate:
        raise KeyError(
            f"There is no derived output {name!r}; this surrogate has {', '.join(self) or 'none'}. To get it, add it "
            "to the problem's `derived` and fit again, which costs no solves."
        )


def after(solution: nn.Module, network: nn.Module) -> nn.Module | None:
    """What a derived output's network does to the predicted solution; None if it works from the input instead."""
    first, *rest = network.children()
    return rest[0] if first is solution else None


def frozen_derived(derived: Mapping[str, Surrogate], solution: nn.Module) -> dict[str, Any]:
    """Derived surrogates as plain data, without what they share with the solution's: its network, guard and inputs."""
    frozen = {}
    for name, one in derived.items():
        head = after(solution, one.network)
        frozen[name] = {
            "network": freeze(one.network if head is None else head),
            "reads_solution": head is not None,
            "error_scale": None if one.error_scale is None else freeze(one.error_scale),
            "space": one.info["spaces"][1],
            "info": {key: value for key, value in one.info.items() if key != "spaces"},
        }
    return frozen


def _error_scale(trust: dict[str, Any]) -> nn.Module | None:
    return trust["error_scale"] and thaw(trust["error_scale"])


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


def _masked_like(old: "Space", interpolation: Any, new: "Space") -> "Space":
    """A space that is masked where its values are interpolated mostly from the masked points of another."""
    if old.masked is None:
        return new
    masked = np.flatnonzero(interpolation[:, old.masked].sum(axis=1) >= 0.5)
    return new.with_mask(masked) if len(masked) else new


def _space(state: dict[str, Any]) -> "Space":
    from lightning_dlrom.spaces import Space

    return Space.from_state(state)
