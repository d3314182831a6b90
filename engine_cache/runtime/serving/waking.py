"""Waking the callers whose requests are answered."""

import asyncio
import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import Sequence

from engine_cache.runtime.serving.batch import Request

_TURNS_SECONDS = 0.005  # for a batch's threads to wake in turn


class Latch:
    """What a thread waits on: as much of a future as is needed, at a tenth of the cost."""

    __slots__ = ("_is_cancelled", "_lock", "turns")

    def __init__(self) -> None:
        self._lock, self._is_cancelled = threading.Lock(), False
        self._lock.acquire()
        self.turns: deque[Latch] | None = None  # of those to be woken after this one

    def wait(self, seconds: float = -1) -> None:
        try:
            self._lock.acquire(timeout=seconds)
        finally:
            self._is_cancelled = True  # after Ctrl-C
            if self.turns:
                _wake_next(self.turns)

    def cancelled(self) -> bool:
        return self._is_cancelled

    def set_result(self, _: None) -> None:
        try:  # noqa: SIM105
            self._lock.release()
        except RuntimeError:  # it was woken already
            pass

    def get_loop(self) -> None:
        return None


def wake_in_turn(latches: Sequence[Latch]) -> None:
    """Have each thread wake the next, and return once all have had their turn.

    Woken all at once, they would only fight for the GIL, with each other and with the server.
    """
    turns = deque([*latches, own := Latch()])
    for latch in latches:
        latch.turns = turns
    _wake_next(turns)
    own.wait(_TURNS_SECONDS)
    turns.clear()
    for latch in latches:  # a thread may be slow to get the GIL, or be interrupted in its turn
        if not latch.cancelled():
            latch.set_result(None)


def _wake_next(turns: deque[Latch]) -> None:
    with contextlib.suppress(IndexError):
        turns.popleft().set_result(None)


def wake(group: Sequence[Request], here: asyncio.AbstractEventLoop | None) -> None:
    """Each other event loop is woken once for the whole batch: that costs more than a row."""
    elsewhere = defaultdict(list)
    for request in group:
        if (loop := request.future.get_loop()) is not None and loop is not here:
            elsewhere[loop].append(request)
        elif not request.future.cancelled():
            request.future.set_result(None)
    for loop, requests in elsewhere.items():
        with contextlib.suppress(RuntimeError):  # the loop is closed, so nobody is waiting
            loop.call_soon_threadsafe(wake, requests, loop)
