"""Choosing between two ways to do one thing, by timing the first calls."""

import time
from collections.abc import Callable

# Calls of each way, whose median ignores a slow start and one stall. They come in one run, since
# one way moves data out of the caches in which the other would find it.
_ROUNDS = 5


class Race:
    def __init__(
        self, finish: Callable[[], None], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        """`finish` waits for the work that a way has started."""
        self._finish, self._clock = finish, clock
        self._costs: list[float] = []
        self._winner: int | None = None

    def run(self, ways: tuple[Callable[[], None], Callable[[], None]], size: int) -> None:
        if self._winner is not None:
            ways[self._winner]()
            return
        self._finish()
        start = self._clock()
        ways[len(self._costs) >= _ROUNDS]()
        self._finish()
        self._costs.append((self._clock() - start) / size)
        if len(self._costs) >= 2 * _ROUNDS:
            runs = self._costs[:_ROUNDS], self._costs[_ROUNDS:]
            self._winner = min((0, 1), key=lambda way: sorted(runs[way])[_ROUNDS // 2])
