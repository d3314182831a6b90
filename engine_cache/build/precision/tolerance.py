"""Checking a rewritten graph, and sparing its most sensitive layers until it is in tolerance."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from engine_cache.build import events
from engine_cache.build.precision.accuracy import Case, Reference
from engine_cache.build.precision.recipe import Lowered, Recipe
from engine_cache.build.precision.sensitivity import Switchboard, first_rows
from engine_cache.comparison import Arrays, Comparison
from engine_cache.display import log
from engine_cache.errors import AccuracyError

_ALARMING = 0.2


@dataclass(frozen=True)
class Trial:
    """A graph with some layers spared, and its errors."""

    lowered: Lowered
    errors: Comparison
    worst_case: Case
    unquantized: Collection[str]
    fp32: Collection[str]

    def to_json(self) -> dict[str, Any]:
        names = {*self.unquantized, *self.fp32}
        spared = [name for name in self.lowered.layers if name in names]
        return {"graph": self.errors.to_json(), **({"spared_layers": spared} if spared else {})}


def checked(recipe: Recipe, reference: Reference, tolerance: float | None) -> Trial:
    """Return a finite graph within tolerance, with as few layers spared as the search finds."""
    search = _Search(recipe, reference, tolerance or math.inf)
    first = search.attempt()
    if search.passes(first):
        if tolerance is None and first.errors.error > _ALARMING:
            log.warning(
                "The output %r differs from FP32's by %.0f%%. Check the samples' preprocessing "
                "(scale, mean and std), or set tolerance to keep the most sensitive layers in a "
                "higher precision.",
                *(first.errors.worst_output, 100 * first.errors.error),
            )
        return first
    if tolerance is None:
        raise AccuracyError(
            f"The output {first.errors.worst_output!r} is not finite: a value overflows in reduced "
            "precision. Check the samples' preprocessing (scale, mean and std). If it is right, "
            "set tolerance, which finds the layers to keep in FP32, name them in "
            "layer_precisions, or try precision='bf16'."
        )
    events.stage(f"The error is {first.errors.error:.3g}: looking for the most sensitive layers")
    found = search.unquantize(first) if recipe.quantizer else search.widen(first)
    log.info(
        "%d sensitive layers are kept in a higher precision, which takes the error from %.3g to "
        "%.3g.",
        *(len({*found.unquantized, *found.fp32}), first.errors.error, found.errors.error),
    )
    return found


@dataclass(frozen=True)
class _Search:
    recipe: Recipe
    reference: Reference
    tolerance: float

    def attempt(self, unquantized: Collection[str] = (), fp32: Collection[str] = ()) -> Trial:
        lowered = self.recipe.lower(unquantized, fp32)
        return Trial(lowered, *self.reference.compare(lowered.model), unquantized, fp32)

    def passes(self, trial: Trial) -> bool:
        return math.isfinite(trial.errors.error) and trial.errors.error <= self.tolerance

    def unquantize(self, first: Trial) -> Trial:
        quantizer = self.recipe.quantizer
        assert quantizer is not None
        free = [name for name in quantizer.layers if name not in self.recipe.chosen]
        fp32: Collection[str] = ()
        # A quantizer clips infinity, so an overflow in FP16 may show only without them.
        if not math.isfinite((unquantized := self.attempt(free)).errors.error):
            fp32 = self.widen(unquantized).fp32
            if self.passes(first := self.attempt((), fp32)):
                return first
        if free:
            board = Switchboard(self.recipe.model, free)
            board.quantize(quantizer)
            free = board.rank(self._probe_feeds(first))
        # The last quantized layer stays, or the engine would be 8-bit in name only.
        ranked = free[:-1] if len(free) == len(quantizer.layers) else free
        return self._fewest(first, ranked, lambda spared: self.attempt(spared, fp32))

    def widen(self, first: Trial) -> Trial:
        precisions = first.lowered.layers
        free = [
            name
            for name, precision in precisions.items()
            if precision in ("fp16", "bf16") and name not in self.recipe.chosen
        ]
        if free:
            board = Switchboard(self.recipe.model, free)
            board.round(precisions)
            free = board.rank(self._probe_feeds(first))
        found = self._fewest(first, free, lambda spared: self.attempt(first.unquantized, spared))
        if set(found.lowered.layers.values()) == {"fp32"}:
            raise self._failure(
                first, "with no layer spared, and within it only in FP32 throughout"
            )
        return found

    def _probe_feeds(self, trial: Trial) -> Arrays:
        feeds = trial.worst_case.feeds
        # Rounding harms all samples alike, but only one of them may overflow.
        return first_rows(self.recipe.model, feeds) if math.isfinite(trial.errors.error) else feeds

    def _fewest(
        self, first: Trial, ranked: list[str], attempt: Callable[[list[str]], Trial]
    ) -> Trial:
        """Bisect for the shortest start of `ranked` that is enough to spare."""
        best = attempt(ranked) if ranked else first
        if not self.passes(best):
            closest = min(first, best, key=lambda trial: trial.errors.error)
            spared = len({*closest.unquantized, *closest.fp32})
            raise self._failure(closest, f"at best, with {spared} layers in a higher precision")
        too_few, enough = 0, len(ranked)
        while enough - too_few > 1:
            # Often a layer or two are to blame, so the first steps are geometric.
            count = max(too_few + 1, math.isqrt(too_few * enough))
            events.progress(f"Trying {count} layers in a higher precision")
            if self.passes(trial := attempt(ranked[:count])):
                best, enough = trial, count
            else:
                too_few = count
        return best

    def _failure(self, trial: Trial, how: str) -> AccuracyError:
        error = trial.errors.error
        outcome = f"has an error of {error:.3g}" if math.isfinite(error) else "is not finite"
        return AccuracyError(
            f"The tolerance of {self.tolerance:g} can't be met: the output "
            f"{trial.errors.worst_output!r} {outcome} {how}. Raise the tolerance, choose a higher "
            "precision, or relax layer_precisions."
        )
