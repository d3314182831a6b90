"""Timing a split model against the whole one, for a decision that is stored."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from engine_cache.spec.tensors import TensorSpec
from engine_cache.spec.values import Shape

_ROUND_SECONDS, _ROUND_CALLS, _FEWEST_ROUNDS = 0.1, 3, 3
# A session takes some calls to settle on a context, and RTX compiles in the background.
_STEADY_ROUNDS, _STEADY_SECONDS = 5, 3.0
_MOST_SECONDS = 60.0
_GAIN = 0.9  # a round that takes less than this share of another is faster, and no noise
_NEW_SIZES, _CALLS_THAT_COUNT = 3, 1000

Call = Callable[[], object]
Feeds = dict[str, Any]


class Rounds(NamedTuple):
    """The median seconds of a call, in each round. Warm-up and other programs only add time."""

    parts: list[float]
    whole: list[float]

    @property
    def parts_win(self) -> bool:
        return min(self.parts) < _GAIN * min(self.whole)


def contest(parts: Call, whole: Call, kernels: Callable[[], int], wait: float) -> Rounds:
    """Take turns until the parts win, or have stopped getting faster and compiling kernels.

    `kernels` gives the size of what has been compiled. Repeating one input is not enough of a
    warm-up: where random numbers decide a part's shapes, each call brings new ones. `wait`
    is what each real call would cost the parts on top of a repeated one.
    """
    rounds, compiled, steady = Rounds([], []), kernels(), 0
    began = changed = time.monotonic()
    while True:
        best = min(rounds.parts, default=0)
        rounds.parts.append(_median_seconds(parts) + wait)
        rounds.whole.append(_median_seconds(whole))
        before, compiled, steady, now = compiled, kernels(), steady + 1, time.monotonic()
        if compiled != before or rounds.parts[-1] < _GAIN * best:
            steady, changed = 0, now
        is_steady = steady >= _STEADY_ROUNDS and now - changed >= _STEADY_SECONDS
        is_lost = is_steady or wait > max(rounds.whole) or now - began >= _MOST_SECONDS
        if (rounds.parts_win or is_lost) and len(rounds.parts) >= _FEWEST_ROUNDS:
            return rounds


class NewSizes:
    """Runs an engine, and notes how much longer its first call at each size takes than a second.

    Where the data decides a size, few real calls repeat one. RTX may compile for each, for seconds.
    """

    def __init__(self, infer: Callable[[Feeds], Feeds], inputs: Sequence[TensorSpec]) -> None:
        self._infer, self._waits = infer, dict[tuple[Shape, ...], float]()
        spans = (zip(spec.profiles[0].min, spec.profiles[0].max, strict=True) for spec in inputs)
        self._sizes = max(math.prod(high - low + 1 for low, high in each) for each in spans)

    @property
    def has_seen_enough(self) -> bool:
        return len(self._waits) >= _NEW_SIZES

    @property
    def wait(self) -> float:
        """The seconds that it adds to the mean call. Each size is compiled only once."""
        later = [*self._waits.values()][1:]  # the first call also loads what all sizes share
        return min(later, default=0) * min(1, self._sizes / _CALLS_THAT_COUNT)

    def run(self, feeds: Feeds) -> Feeds:
        shapes = tuple(array.shape for array in feeds.values())
        if not self.has_seen_enough and shapes not in self._waits:
            first, second = (_seconds(partial(self._infer, feeds)) for _ in range(2))
            self._waits[shapes] = max(0, first - second)
        return self._infer(feeds)


def _median_seconds(call: Call) -> float:
    began, seconds = time.monotonic(), list[float]()
    while len(seconds) < _ROUND_CALLS or time.monotonic() - began < _ROUND_SECONDS:
        seconds.append(_seconds(call))
    return statistics.median(seconds)


def _seconds(call: Call) -> float:
    start = time.monotonic()
    call()
    return time.monotonic() - start
