"""Timing a split model against the whole one, for a decision that is stored."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from engine_cache.errors import InputError
from engine_cache.spec.tensors import TensorSpec

_ROUND_SECONDS, _ROUND_CALLS, _FEWEST_ROUNDS = 0.1, 3, 3
# A session takes some calls to settle on a context, and RTX compiles in the background.
_STEADY_ROUNDS, _STEADY_SECONDS = 5, 3.0
_MOST_SECONDS = 60.0
_GAIN = 0.9  # a round that takes less than this share of the best one is no noise
_NEW_SIZES = 3

Call = Callable[[], object]


class Rounds(NamedTuple):
    """The median seconds of a call, in each round. Warm-up and other programs only add time."""

    parts: list[float]
    whole: list[float]

    @property
    def parts_win(self) -> bool:
        return min(self.parts) < min(self.whole)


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


def seconds_for_a_new_size(infer: Callable[[Any], object], inputs: Sequence[TensorSpec]) -> float:
    """Return how much longer an engine's first call at a size takes than its second.

    Where the data decides a size, few real calls repeat one. RTX may compile for each, for seconds.
    """
    waits = []
    for step in range(1, _NEW_SIZES + 1):
        feeds = {}
        for spec in inputs:
            span = spec.profiles[0]
            shape = [min(opt + step, most) for opt, most in zip(span.opt, span.max, strict=True)]
            feeds[spec.name] = np.zeros(shape, spec.dtype)
        with contextlib.suppress(InputError):  # such sizes need not fit together
            first, second = (_seconds(partial(infer, feeds)) for _ in range(2))
            waits.append(max(0, first - second))
    return min(waits, default=0)  # the first of them also loads the kernels that all share


def _median_seconds(call: Call) -> float:
    began, seconds = time.monotonic(), list[float]()
    while len(seconds) < _ROUND_CALLS or time.monotonic() - began < _ROUND_SECONDS:
        seconds.append(_seconds(call))
    return statistics.median(seconds)


def _seconds(call: Call) -> float:
    start = time.monotonic()
    call()
    return time.monotonic() - start
