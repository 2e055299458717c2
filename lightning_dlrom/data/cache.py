"""Which stored set, or trained surrogate, belongs to the present solver.

A set has one or more claims. Each says that its samples are those of a solver with certain parts, which reads
certain files. The first is made with the set, and `--data.adopt` adds others.
"""

import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, TypedDict

from lightning_dlrom.data.repeatability import reproduces
from lightning_dlrom.data.store import Store, write_note
from lightning_dlrom.errors import InputError, StorageError
from lightning_dlrom.problems.identity.code import digest
from lightning_dlrom.problems.identity.watch import MISSING, OWN, Observation, changed_files, content_digest, places_of
from lightning_dlrom.problems.pool import SolverPool
from lightning_dlrom.sketches import same_sketches
from lightning_dlrom.spaces import Space

log = logging.getLogger(__name__)

# Two back ends state the same PDE differently, so only solving can tell whether they agree.
BACK_END_PARTS = ("the back end", "the form")
LISTED_PARTS = 4


class Claim(TypedDict):
    """That a set's samples are those of a certain solver.

    Attributes:
        id: Marks the notes and failures that belong to it.
        time: When it was made. The newest that fits is used.
        parts: The solver's, as in `SolverPool`.
        observations: What the solver was seen to read while it made the samples.
    """

    id: str
    time: float
    parts: dict[str, str]
    observations: list[Observation]


def claims_of(store: Store) -> list[Claim]:
    """A set's claims. One of format version 1 has none until it is adopted."""
    made = [store.about["claim"]] if "claim" in store.about else []
    made += [note["adopted"] for note in store.notes if "adopted" in note]
    return [
        Claim(
            id=claim["id"],
            time=claim["time"],
            parts=claim["parts"],
            observations=claim["observations"] + [n["seen"] for n in store.notes if n.get("claim") == claim["id"]],
        )
        for claim in made
    ]


def new_claim(pool: SolverPool) -> Claim:
    """A claim for the present solver."""
    return Claim(id=uuid.uuid4().hex, time=time.time(), parts=pool.parts, observations=list(pool.observations))


def record(folder: Path, claim: str, observations: list[Observation]) -> None:
    """Add to what a claim knows of its solver."""
    for seen in observations:
        write_note(folder, {"claim": claim, "seen": seen})


def differences(claim: Claim, pool: SolverPool) -> list[str]:
    """The names of the parts and files in which the present solver differs from a claim's. It takes no solves."""
    names = {**claim["parts"], **pool.parts}
    parts = [name for name in names if claim["parts"].get(name) != pool.parts.get(name)]
    files = changed_files(claim["observations"], pool.observations[0]["roots"])
    return parts + list(dict.fromkeys(name if name[0] == "$" else f"the file {Path(name).name}" for name in files))


def doubts(claim: Claim, pool: SolverPool) -> list[str]:
    """What may have changed a solve although no part or file differs, and so calls for a check by solving."""
    found = sorted({name for seen in (*claim["observations"], pool.observations[0]) for name in seen["blind_spots"]})
    if pool.observations[0]["surroundings"] not in [seen["surroundings"] for seen in claim["observations"]]:
        found.append("packages or a job's variables that have changed")
    return found


def in_words(names: list[str]) -> str:
    """The first few names, as a phrase."""
    return ", ".join(names[:LISTED_PARTS]) + (" and more" if len(names) > LISTED_PARTS else "")


def other_inputs(spaces: list[Space], law: list[float], pool: SolverPool, present_law: list[float]) -> str | None:
    """What sets stored samples apart from the present ones, whatever the solver: their mesh or their law."""
    if [space.digest for space in spaces] != [pool.input_space.digest, pool.output_space.digest]:
        return "another mesh"
    return None if same_sketches(law, present_law) else "another law of the input"


class Cache:
    """The sets of one problem in a cache folder, as the present solver sees them.

    Args:
        folder: The cache.
        pool: The present solver.
        about: What a new set would say of itself: "problem", "seed" and "law" are used.
    """

    def __init__(self, folder: Path, pool: SolverPool, about: dict[str, Any]) -> None:
        self.folder, self.pool, self.about = folder, pool, about
        self._name = about["problem"].lower()
        spaces = pool.input_space.digest, pool.output_space.digest
        self.stem = f"{self._name}-{digest(about['seed'], spaces, sorted(pool.parts.items()))[:12]}"
        self._verdicts: dict[str, bool] = {}

    def sets(self) -> Iterator[Store]:
        """All sets under the problem's name."""
        for path in sorted(self.folder.glob(f"{self._name}-*/set.h5")):
            try:
                yield Store(path.parent.resolve())
            except StorageError:
                if path.parent.name.startswith(self.stem):  # A damaged set of another solver is not in the way.
                    raise

    def free_folder(self) -> Path:
        """Where a new set goes."""
        folders = (self.folder / f"{self.stem}-{number}" for number in count(1))
        return next(folder for folder in folders if not folder.is_symlink() and not any(folder.glob("*.h5")))

    def find(self) -> tuple[Store, Claim] | None:
        """The set of the present solver, law and seed, with the claim that says so."""
        fitting = [
            (store, claim)
            for store in self.sets()
            if self._has_same_inputs(store)
            for claim in claims_of(store)
            if claim["parts"] == self.pool.parts and not differences(claim, self.pool)
        ]
        fitting.sort(key=lambda pair: -pair[1]["time"])
        return next((pair for pair in fitting if self._passes_spot_check(*pair)), None)

    def _has_same_inputs(self, store: Store) -> bool:
        same_draws = store.about["seed"] == self.about["seed"] and same_sketches(store.about["law"], self.about["law"])
        return same_draws and not other_inputs(store.spaces, store.about["law"], self.pool, self.about["law"])

    def _passes_spot_check(self, store: Store, claim: Claim) -> bool:
        reasons = doubts(claim, self.pool)
        if reasons and store.id not in self._verdicts:
            log.info("Solving a few stored samples again, since the solver uses %s.", in_words(reasons))
            if self._reproduces(store):
                with suppress(StorageError):  # A read-only cache is checked each time.
                    record(store.folder, claim["id"], [{**self.pool.observations[0], "files": {}, "blind_spots": []}])
        return not reasons or self._verdicts[store.id]

    def _reproduces(self, store: Store) -> bool:
        if store.id not in self._verdicts:
            some = store.witnesses()
            self.pool.patience.learn(store.seconds, is_first=True)
            self._verdicts[store.id] = reproduces(self.pool, store.read("inputs", some), store.read("outputs", some))
        return self._verdicts[store.id]

    def explain_new_set(self) -> None:
        """Say why the nearest of the stored sets does not serve, and how to adopt it."""
        stores = [store for store in self.sets() if len(store.indices)]
        alike = [store for store in stores if self._has_same_inputs(store)]
        if not alike:
            if stores:
                log.info("Starting a new set: the stored ones have another mesh, law or seed.")
            return
        claimed = [(differences(c, self.pool), -c["time"], s.folder) for s in alike for c in claims_of(s)]
        if not claimed:
            why, folder = "an earlier release did not record which solver made", alike[-1].folder
        else:
            names, _, folder = min(claimed, key=lambda found: (len(found[0]), found[1]))
            if not names:
                log.warning("Starting a new set: the solver no longer gives the solutions in %s.", folder)
                return
            why = f"{in_words(names)} changed since"
        log.warning(
            "Starting a new set: %s %s. If the solutions are still the same, keep that set with --data.adopt %s",
            *(why, folder.name, folder),
        )

    def adopt(self, folder: Path) -> None:
        """Make a set the present solver's, for this run and later ones, unless its own samples speak against it."""
        store = Store(folder)
        if other := other_inputs(store.spaces, store.about["law"], self.pool, self.about["law"]):
            raise InputError(f"{folder} cannot be adopted: it has {other}. Leave out --data.adopt.")
        found = self.find()
        if found is not None and found[0].id == store.id:
            return
        if not self._reproduces(store):
            raise InputError(
                f"{folder} cannot be adopted: the solver gives other solutions for its inputs. Leave out "
                "--data.adopt, or train on the set as it is with --data.snapshots."
            )
        claim, roots = new_claim(self.pool), self.pool.observations[0]["roots"]
        claim["observations"] += [_seen_now(seen, roots) for old in claims_of(store) for seen in old["observations"]]
        write_note(store.folder, {"adopted": claim})
        if store.id not in [known.id for known in self.sets()]:
            self._link(store.folder)
        log.info("Adopted %s. Later runs need no --data.adopt.", store.folder)

    def _link(self, folder: Path) -> None:
        """Let later runs find a set that lies elsewhere, or under another name."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.free_folder().symlink_to(folder.resolve())
        except OSError as error:
            raise unwritable(self.folder, error) from error


def unwritable(cache: Path, error: OSError) -> StorageError:
    """The error for a cache that cannot be written."""
    return StorageError(f"Cannot write to the cache {cache}: {error.strerror}. Choose a writable --data.cache_dir.")


def _seen_now(seen: Observation, roots: list[str]) -> Observation:
    """An earlier observation with its files as they are now. A few solves would not show all that a solver reads."""
    files = {
        place: OWN if state == OWN else content_digest(place)
        for name, state in seen["files"].items()
        for place in places_of(name, seen["roots"], roots)
    }
    moved = {place: state for place, state in files.items() if state != MISSING or place in seen["files"]}
    return {**seen, "files": moved, "roots": roots}
