"""A set of input and output snapshots, its splits, and its statistics on the training split."""

import hashlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import chain
from typing import Any, Literal, Protocol

import numpy as np
import scipy.sparse as sp

from lightning_dlrom.choices import Choices
from lightning_dlrom.errors import InputError
from lightning_dlrom.sketches import same_sketches, sketch
from lightning_dlrom.spaces import Array, Indices, Space
from lightning_dlrom.spectra import Spectrum, pod, pod_of_few

Split = Literal["train", "val", "calibration", "test"]

BLOCK_VALUES = 2**21
IN_MEMORY_BYTES = 2**29
# Up to so many samples for each mode, the method of snapshots is the quicker POD. It serves only data that need
# many modes, since those have no tail below what it resolves.
FEW_FOR_EACH_MODE, MANY_MODES = 3, 256
MIN_SNAPSHOTS = 3
TINY = 1e-37
# Modes that are computed at least, so that the tails, the advice and a small model share one POD.
USUAL_RANK = 64


class Rows(Protocol):
    """Samples that are read a few at a time, so that they need not fit in memory."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Any, /) -> Any:
        """The samples at increasing indices."""


@dataclass(frozen=True, eq=False)
class Frame:
    """Coordinates w = (v − offset) / unit in which every field has values near 1 and equal weight.

    Attributes:
        offset: One number for each dof.
        unit: One number for each dof, constant within a field.
        weights: ‖weights · v‖ is the norm of the frame, in which the mean of ‖w‖² is about 1.
        gram: The inner product of w that gives that norm.
    """

    offset: Array
    unit: Array
    weights: Array
    gram: sp.csr_array

    def uncentred(self) -> "Frame":
        """The same units and norm, with no offset."""
        return replace(self, offset=np.zeros_like(self.offset))


@dataclass(eq=False)
class Side:
    """The inputs, or the outputs, of a set.

    Attributes:
        rows: All samples.
        space: Their space.
        splits: The increasing indices of each split.
        symmetries: Maps of flat rows that give further training samples.
        logged: The dofs at which `blocks` gives the logarithm, if any.
    """

    rows: Rows
    space: Space
    splits: dict[Split, Indices]
    symmetries: list[Callable[[Array], Array]] = field(default_factory=list)
    logged: Indices | None = None
    _spectra: dict[str, tuple[int, Spectrum]] = field(default_factory=dict, init=False, repr=False)

    @property
    def n_augmented(self) -> int:
        """The number of training samples, with their symmetric images."""
        return len(self.splits["train"]) * (1 + len(self.symmetries))

    def take(self, indices: Indices) -> Array:
        """Flat float64 samples at increasing indices."""
        return np.asarray(self.rows[indices], np.float64).reshape(len(indices), self.space.size)

    def blocks(self, split: Split, augmented: bool = False, size: int | None = None) -> Iterator[Array]:
        """A pass over a split; if `augmented`, each block is followed by its symmetric images."""
        size = size or max(16, BLOCK_VALUES // self.space.size)
        indices = self.splits[split]
        for start in range(0, len(indices), size):
            block = self.take(indices[start : start + size])
            yield self.warp(block)
            if augmented:
                yield from (self.warp(symmetry(block)) for symmetry in self.symmetries)

    def warp(self, rows: Array, inverse: bool = False) -> Array:
        """Rows with the logarithm taken, or undone, at the `logged` dofs."""
        if self.logged is None:
            return rows
        rows = rows.copy()
        rows[:, self.logged] = np.exp(rows[:, self.logged]) if inverse else np.log(rows[:, self.logged].clip(TINY))
        return rows

    @cached_property
    def unskewed(self) -> "Side":
        """This side with the logarithm of each field that is positive and skewed, as lognormal ones are.

        The logarithm of such a field needs far fewer modes. If there is none, the result is this side itself.
        """
        block = next(
            self.blocks("train", size=max(256, BLOCK_VALUES // self.space.size) if self.space.size < 2**15 else 32)
        )
        logged = [
            field.dofs.ravel() for field in self.space.fields.values() if _is_lognormal(block[:, field.dofs.ravel()])
        ]
        return self._in_logarithms(logged) if logged else self

    @cached_property
    def logarithms(self) -> "Side":
        """This side with the logarithm of every field that is positive; itself if there is none."""
        return self._in_logarithms([field.dofs.ravel() for field in self.space.fields.values()])

    def _in_logarithms(self, parts: list[Indices]) -> "Side":
        lowest = np.min([rows.min(axis=0) for rows in self.blocks("train")], axis=0)
        positive = [dofs for dofs in parts if lowest[dofs].min() > 1e6 * TINY]
        return replace(self, logged=np.concatenate(positive)) if positive else self

    @cached_property
    def mean(self) -> Array:
        """The mean of the training split."""
        first = next(self.blocks("train", size=1))[0]
        # Summing differences keeps the digits under a large offset, and a constant exactly constant.
        return first + sum((block - first).sum(axis=0) for block in self.blocks("train")) / len(self.splits["train"])

    @cached_property
    def deviations(self) -> Array:
        """The standard deviation of each dof over the training split."""
        squares = sum(((block - self.mean) ** 2).sum(axis=0) for block in self.blocks("train"))
        return np.sqrt(squares / len(self.splits["train"]))

    @cached_property
    def norms(self) -> Array:
        """‖v‖ of each training sample."""
        return np.concatenate([self.space.norm(block) for block in self.blocks("train")])

    def spectrum(self, rank: int, scaled: bool = False, centred: bool = True) -> Spectrum:
        """The POD of the training split, with at most `rank` modes.

        It is uncentred and in the space's own norm, unless `scaled` asks for the `frame`, with or without its offset.
        """
        if scaled:
            frame, kind = (self.frame, "centred") if centred else (self.frame.uncentred(), "scaled")
            return self._remembered(kind, rank, lambda: self.pod(frame, rank))
        return self._remembered("raw", rank, lambda: self._uncentred(rank))

    def _remembered(self, kind: str, rank: int, compute: Callable[[], Spectrum]) -> Spectrum:
        """The first modes of a kind of POD, which is computed again only if more are asked for than before."""
        asked, spectrum = self._spectra.get(kind, (0, None))
        exhausted = spectrum is not None and spectrum.rank < asked
        if spectrum is None or (rank > asked and not exhausted):
            spectrum = compute()
            self._spectra[kind] = rank, spectrum
        return spectrum.truncated(rank)

    def _uncentred(self, rank: int) -> Spectrum:
        return pod(lambda: self.blocks("train"), self.space.gram, rank)

    def plain_pod(self, rank: int) -> tuple[Frame, Spectrum]:
        """The baseline of every fit: the uncentred POD of the training snapshots alone, in the frame's norm.

        Returns:
            The frame without its offset, and at most `rank` modes in it.
        """
        frame, computed = self.frame.uncentred(), max(rank, USUAL_RANK)
        if len(self.space.fields) > 1:
            spectrum = self._remembered(
                "plain", computed, lambda: pod(lambda: self._units(frame), frame.gram, computed)
            )
            return frame, spectrum.truncated(rank)
        # With one field the frame only scales the space's norm, so the POD behind the tails serves.
        raw, weight = self.spectrum(computed).truncated(rank), frame.weights[0]
        return frame, Spectrum(
            raw.values * weight**2, raw.modes / (weight * frame.unit[0]), raw.total * weight**2, frame.gram
        )

    def _units(self, frame: Frame) -> Iterator[Array]:
        return (block / frame.unit for block in self.blocks("train"))

    def pod(self, frame: Frame, rank: int, extra: Array | None = None) -> Spectrum:
        """The POD in a frame, of as many training samples as that rank needs, and of any `extra` flat rows.

        Symmetric images fill a shortfall.
        """
        train, wanted = self.splits["train"], max(2048, 32 * rank)
        some = replace(self, splits={"train": train[:: max(1, len(train) // wanted)]})
        some.symmetries = self.symmetries[: max(0, -(-wanted // len(train)) - 1)]

        def blocks() -> Iterator[Array]:
            for block in chain(some.blocks("train", augmented=True), [] if extra is None else [extra]):
                shifted = block - frame.offset
                yield np.divide(shifted, frame.unit, out=shifted)

        if 8 * self.space.size * some.n_augmented > IN_MEMORY_BYTES:
            return pod(blocks, frame.gram, rank)
        held = list(blocks())
        if extra is not None and rank > MANY_MODES and some.n_augmented + len(extra) <= FEW_FOR_EACH_MODE * rank:
            return pod_of_few(np.vstack(held), frame.gram, rank)
        return pod(lambda: held, frame.gram, rank)

    @cached_property
    def frame(self) -> Frame:
        """Centred on the training mean, with each field scaled by its spread."""
        squares, energies = np.zeros(self.space.size), np.zeros(self.space.size)
        for block in self.blocks("train"):
            columns = np.ascontiguousarray((block - self.mean).T)
            squares += np.einsum("ij,ij->i", columns, columns)
            energies += np.einsum("ij,ij->i", columns, self.space.gram @ columns)
        count, diagonal = len(self.splits["train"]), self.space.gram.diagonal()
        unit, weights = np.ones(self.space.size), np.ones(self.space.size)
        for part in self.space.fields.values():
            dofs = part.dofs.ravel()
            spread, level = np.sqrt(squares[dofs].mean() / count), np.abs(self.mean[dofs]).max()
            varies = spread > 1e-14 * level
            unit[dofs] = spread if varies else level or 1.0
            energy = energies[dofs].sum() / count if varies else diagonal[dofs] @ unit[dofs] ** 2
            weights[dofs] = (len(self.space.fields) * energy) ** -0.5
        scaling = sp.diags_array(weights * unit)
        return Frame(self.mean, unit, weights, sp.csr_array(scaling @ self.space.gram @ scaling))

    def balance(self) -> tuple[Array, sp.csr_array]:
        """Weights of the dofs that make all fields count equally, and the Gram matrix of ‖weights · v‖.

        For one field they are 1, so the norm is the space's own.
        """
        if len(self.space.fields) == 1:
            return np.ones(self.space.size), self.space.gram
        scaling = sp.diags_array(self.frame.weights)
        return self.frame.weights, sp.csr_array(scaling @ self.space.gram @ scaling)


@dataclass(eq=False)
class Snapshots:
    """Pairs (μ, u), split for training, validation, calibration and test.

    Attributes:
        inputs: The μ.
        outputs: The u. They share their splits with the inputs.
        n_parameters: p, if μ is known to depend on finitely many numbers.
        origin: Arrays and plain values that say where the set came from. Surrogates keep them.
        groups: A label for each row, equal for rows that belong to one case; None if all rows are independent.
        own_test: Whether the user gave the test split apart. It may then follow another law than the rest.
        failed_inputs: The flat inputs whose solves failed, if any are known.
        sampler: Gives the map from standard normal vectors to inputs, if their law is known.
        choices: What was decided while reading and splitting the set.
        derived: Further outputs by name, such as a drag or a stress. They share rows and splits with the inputs.
        without_labels: The true solves alone, if a teacher's labels follow them as further rows.
    """

    inputs: Side
    outputs: Side
    n_parameters: int | None = None
    origin: dict[str, Any] = field(default_factory=dict)
    groups: Indices | None = None
    own_test: bool = False
    failed_inputs: Array | None = None
    sampler: Callable[[], Any] | None = None
    choices: Choices = field(default_factory=dict)
    derived: dict[str, Side] = field(default_factory=dict)
    without_labels: "Snapshots | None" = None

    def __post_init__(self) -> None:
        self.derived = {name: replace(side, splits=self.inputs.splits) for name, side in self.derived.items()}
        if not all(self.count(split) for split in ("train", "val", "test")):
            raise InputError(
                f"{len(self.inputs.rows)} snapshots leave the training, validation or test split empty. "
                f"Give at least {MIN_SNAPSHOTS}, and a test fraction above 0."
            )

    @property
    def solved(self) -> "Snapshots":
        """The true solves."""
        return self.without_labels or self

    def count(self, split: Split) -> int:
        """The number of snapshots in a split."""
        return len(self.inputs.splits[split])

    def with_splits(self, symmetries: bool = True, **splits: Indices) -> "Snapshots":
        """The set with other increasing rows in some splits, and maybe without its symmetries."""
        changed: Any = {**self.inputs.splits, **splits}
        inputs, outputs = (
            replace(side, splits=changed, symmetries=side.symmetries if symmetries else [])
            for side in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs)

    @cached_property
    def parameter_count(self) -> int | None:
        """p, if it is known, or if the inputs or their logarithms are sums of a few fixed fields."""
        if self.n_parameters is not None:
            return self.n_parameters
        sides = dict.fromkeys((self.inputs, self.inputs.logarithms))
        ranks = [side.spectrum(USUAL_RANK, scaled=True).exact_rank() for side in sides]
        # N samples always lie in a space of N − 1 dimensions, which says nothing.
        return min((rank for rank in ranks if rank is not None and 2 * rank < self.count("train")), default=None)

    def blocks(self, split: Split, augmented: bool = False) -> Iterator[tuple[Array, Array]]:
        """A pass over the pairs of a split, as flat float64 rows.

        Args:
            split: "train", "val", "calibration" or "test".
            augmented: Whether to include the images under the symmetries.

        Returns:
            Blocks of inputs and solutions, of shapes (N, input size) and (N, output size).
        """
        size = self.block_size
        return zip(self.inputs.blocks(split, augmented, size), self.outputs.blocks(split, augmented, size), strict=True)

    @property
    def block_size(self) -> int:
        """How many pairs are held in memory at a time."""
        return max(16, BLOCK_VALUES // max(self.inputs.space.size, self.outputs.space.size))

    def rows_of(self, side: Side, split: Split, positions: Indices) -> Array:
        """The inputs or outputs at any positions in a pass of `blocks`, which for training is augmented."""
        symmetries = side.symmetries if split == "train" else []
        block, within = np.divmod(positions, self.block_size * (1 + len(symmetries)))
        first = block * self.block_size
        image, offset = np.divmod(within, np.minimum(self.block_size, self.count(split) - first))
        indices, order = np.unique(side.splits[split][first + offset], return_inverse=True)
        rows = side.take(indices)[order]
        for number in np.unique(image[image > 0]):
            rows[image == number] = symmetries[number - 1](rows[image == number])
        return rows

    def __reduce__(self) -> tuple[Any, ...]:
        # `ddp_spawn` pickles the data for its own workers, and symmetries are closures.
        import cloudpickle

        return _from_pickle, (cloudpickle.dumps({key.name: getattr(self, key.name) for key in fields(self)}),)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What tells this set from another, up to round-off in its solves. Labels do not count."""
        if self.without_labels is not None:
            return self.without_labels.identity
        train = self.inputs.splits["train"]
        some = train[np.unique(np.linspace(0, len(train) - 1, 16).astype(int))]
        sides = (self.inputs, self.outputs)
        return {
            "spaces": [side.space.digest for side in sides],
            "train": hashlib.sha256(train.astype(np.int64).tobytes()).hexdigest()[:16],
            "sketches": [sketch(side.take(some) - side.take(some[:1])) + sketch(side.mean) for side in sides],
        }

    @property
    def derived_identity(self) -> dict[str, list[float]]:
        """What tells each derived output from an edited one, up to round-off."""
        return {name: sketch(side.mean) + sketch(side.deviations) for name, side in self.derived.items()}

    def checked_against(self, identity: dict[str, Any]) -> "Snapshots":
        """This set, if it is the one with that `identity`. Raises otherwise."""
        ours = self.identity
        if ours["spaces"] != identity["spaces"]:
            other = "another mesh"
        elif ours["train"] != identity["train"] or not all(map(same_sketches, ours["sketches"], identity["sketches"])):
            other = "other snapshots"
        else:
            return self
        raise InputError(
            f"The model or checkpoint was trained on {other}. Give it the data options of its own run "
            "(its config.yaml has them), or start a new fit."
        )


def _from_pickle(content: bytes) -> Snapshots:
    return Snapshots(**pickle.loads(content))


def _is_lognormal(values: Array) -> bool:
    def skewness(x: Array) -> float:
        centred = x - x.mean(axis=0)
        centred /= centred.std() or 1.0
        return float(np.mean(centred * centred * centred))

    return len(values) >= 20 and values.min() > 0 and skewness(values) > max(0.4, 2 * abs(skewness(np.log(values))))
