"""Whether a request would hit and, if not, why."""

import contextlib
from dataclasses import dataclass, replace
from typing import NoReturn

from engine_cache.deadline import Deadline
from engine_cache.errors import CacheMissError, StoreError
from engine_cache.params import DEFAULTS
from engine_cache.steps import best
from engine_cache.steps.request import Request
from engine_cache.store.entries import DamagedError, Entry
from engine_cache.store.tiers import Tiers


@dataclass(frozen=True)
class Explanation:
    """`reasons` is empty for a hit. `nearest` is the key of the entry that they compare with."""

    key: str
    hit: bool
    reasons: tuple[str, ...] = ()
    nearest: str | None = None

    def __str__(self) -> str:
        if self.hit:
            return f"hit: {self.key[:12]}"
        nearest = f" (nearest entry: {self.nearest[:12]})" if self.nearest else ""
        return f"miss: {'; '.join(self.reasons)}{nearest}"


def explain(tiers: Tiers, request: Request) -> Explanation:
    """Look in every tier. The remote is asked for its record, and no plan is downloaded."""
    request = best.settled(tiers, request, Deadline())
    digest = request.key.digest
    if tiers.find("engine", digest):
        return Explanation(digest, hit=True)
    miss = explain_miss(tiers, request)
    if tiers.remote is None or request.params.precision == "best":
        return miss
    try:
        if (lacking := tiers.remote.lacks("engine", digest)) is None:
            return Explanation(digest, hit=True)
        reason = f"in {tiers.remote.url}, {lacking}"
    except StoreError as error:
        reason = str(error).rstrip(".")
    return replace(miss, reasons=(*miss.reasons, reason))


def explain_miss(tiers: Tiers, request: Request) -> Explanation:
    """Say why the local tiers have no engine for a request."""
    digest = request.key.digest
    if request.params.precision == "best":
        return Explanation(digest, False, ("no precision has been chosen for it on this GPU",))
    for folder in tiers.local:
        try:
            tiers.inspect(folder, "engine", digest)
        except DamagedError as error:
            return Explanation(digest, False, (f"its entry is damaged: {error}",))
    related = (entry for entry in tiers.list("engine") if _same_model(request, entry))
    with contextlib.suppress(ValueError):
        nearest = min(related, key=lambda entry: _distance(request, entry))
        reasons = tuple(request.key.changes_from(nearest.key, DEFAULTS))
        return Explanation(digest, False, reasons, nearest.manifest["key"])
    empty = (f"the layer {at.path} holds no cache" for at in tiers.absent_layers())
    return Explanation(digest, False, (f"the cache has no engine for {request.label}", *empty))


def refuse_to_build(tiers: Tiers, request: Request) -> NoReturn:
    tiers.index.count(misses=1)
    raise CacheMissError(
        f"The cache in {tiers.folder.path} is lookup-only, and {request.source.label} is a "
        f"{explain_miss(tiers, request)}. Build it beforehand with the same parameters and "
        "TensorRT, for example with `engine-cache warm`."
    )


def _same_model(request: Request, entry: Entry) -> bool:
    """An entry is worth comparing with if it shares the model's name or one of its files."""
    stored = entry.key.parts
    shared = (name for name in request.key.labels if stored.get(name) == request.key.parts[name])
    same_name = entry.manifest["model"].rpartition("/")[2] == request.label
    return same_name or any(not name.startswith(("calibration", "plugin")) for name in shared)


def _distance(request: Request, entry: Entry) -> tuple[int, bool, float]:
    elsewhere = entry.manifest["model"] != request.source.label
    changes = request.key.changes_from(entry.key, DEFAULTS)
    return len(changes), elsewhere, -entry.manifest["created"]
