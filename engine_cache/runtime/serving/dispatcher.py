"""The queue of one engine, and who empties it.

Handing a batch to a thread and back costs as much as a small batch takes. So an event loop starts
its own light batches, and looks for their end between its other callbacks. Threads do the rest.
"""

import asyncio
import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine_cache.errors import QueueFullError
from engine_cache.runtime.serving.batch import Request
from engine_cache.runtime.serving.joiner import Joiner
from engine_cache.runtime.serving.stats import Counters
from engine_cache.runtime.serving.waking import Latch, wake, wake_in_turn
from engine_cache.runtime.session import Session

Loop = asyncio.AbstractEventLoop
# Waiting requests are shared among idle sessions, so that the GPU works while callers are woken.
LEAST_SHARE = 8
_SPIN_SECONDS, _NAP_SECONDS = 0.005, 0.001


class ClosedError(Exception):
    """The dispatcher takes no more requests."""


class _Job(NamedTuple):
    session: Session
    group: list[Request]
    started: float
    finish: Callable[[], bool] | None = None  # if it is on the GPU already


class Dispatcher:
    def __init__(
        self, sessions: Sequence[Session], joiner: Joiner, max_queue: int, counters: Counters
    ) -> None:
        self.joiner = joiner
        self.queue: deque[Request] = deque()
        self._sessions, self._max_queue, self._counters = sessions, max_queue, counters
        self._idle = list(reversed(sessions))  # a stack, so that light traffic keeps to one
        self._flying: list[_Job] = []  # that loops have started
        self._handed: deque[_Job] = deque()  # that loops have left to the threads
        self._pumping: weakref.WeakSet[Loop] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self.is_closed = self._threads_wait = False
        self._is_quiet = True  # the latest request of a loop found no other
        self._waking = 0  # workers whose callers are being woken, and may well ask again
        self._workers = [
            threading.Thread(target=self._work, name="engine-cache-serve", daemon=True)
            for _ in sessions
        ]
        for worker in self._workers:
            worker.start()

    def submit(self, request: Request) -> None:
        """Queue a thread's request and give it a latch, unless it can run here and now."""
        with self._lock:
            if self.queue or self._waking or not self._idle or self.is_closed:
                request.future = Latch()
                self._enqueue(request)
                self._threads_wait = True
                if (self._idle or self._flying) and not self._waking:
                    self._changed.notify()
                return
            session = self._idle.pop()
        self._complete(_Job(session, [request], time.perf_counter()))

    def submit_from(self, loop: Loop, request: Request) -> None:
        with self._lock:
            self._enqueue(request)
            # The first of a group finds no other either. Only recent traffic tells the two apart.
            was_quiet = self._is_quiet
            self._is_quiet = len(self.queue) == 1 and len(self._idle) == len(self._sessions)
            if loop in self._pumping:
                return
            is_alone = was_quiet and self._is_quiet
        if is_alone:
            self._start_batches()
        self._pump_soon(loop)

    def close(self) -> None:
        """Answer what was submitted, and then free the sessions."""
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()
        for worker in self._workers:
            worker.join()
        for session in reversed(self._sessions):
            session.close()

    def _enqueue(self, request: Request) -> None:
        if self.is_closed:
            raise ClosedError
        if len(self.queue) >= self._max_queue:
            self.queue = deque(self._not_cancelled(self.queue))
            if len(self.queue) >= self._max_queue:
                self._counters.count("rejected")
                raise QueueFullError(
                    f"The server's queue is full: {self._max_queue} requests are waiting.",
                    "Try again later, or raise max_queue.",
                    setting="max_queue",
                )
        self.queue.append(request)

    def _not_cancelled(self, requests: Sequence[Request]) -> list[Request]:
        wanted = [request for request in requests if not request.future.cancelled()]
        if len(wanted) < len(requests):
            self._counters.count("cancelled", times=len(requests) - len(wanted))
        return wanted

    def _from_queue(self) -> _Job | None:
        """Call this with the lock."""
        while self.queue and self._idle:
            share = max(LEAST_SHARE, -(-len(self.queue) // len(self._idle)))
            group = self._not_cancelled(self.joiner.take(self.queue, share))
            self._threads_wait &= bool(self.queue)
            if group:
                return _Job(self._idle.pop(), group, time.perf_counter())
        return None

    def _pump_soon(self, loop: Loop) -> None:
        with self._lock:
            if loop in self._pumping:
                return
            self._pumping.add(loop)
        loop.call_soon(self._pump, loop)

    def _pump(self, loop: Loop) -> None:
        try:
            self._start_batches()
            self._finish_a_batch(loop)
        except BaseException:  # Ctrl-C
            with self._lock:
                self._pumping.discard(loop)
            self._pump_soon(loop)
            raise
        with self._lock:
            is_near = (
                self._flying and time.perf_counter() < self._flying[-1].started + _SPIN_SECONDS
            )
            if is_near or (self.queue and self._idle):
                loop.call_soon(self._pump, loop)
                return
            self._pumping.discard(loop)
            if self.queue or self._flying or len(self._idle) < len(self._sessions):
                loop.call_later(_NAP_SECONDS, self._pump_soon, loop)

    def _finish_a_batch(self, loop: Loop) -> None:
        """Only one, so that its callers' next batch starts before other callers are woken."""
        job, has_finished = None, False
        try:
            with self._lock:
                if job := next((job for job in self._flying if job.session._is_done()), None):
                    self._flying.remove(job)
            has_finished = job is not None and _has_finished(job)
        finally:
            if job and not has_finished:
                self._hand_over(job._replace(finish=None))
        if job and has_finished:
            self._release(job, [len(job.group)])
            wake(job.group, loop)

    def _start_batches(self) -> None:
        while self.queue and self._idle:
            with self._lock:
                has_threads = self._threads_wait
                if not (job := self._from_queue()):
                    return
            finish = None
            try:
                # A thread must not come to wait for a loop, which may stop.
                if not (has_threads and any(type(r.future) is Latch for r in job.group)):
                    with contextlib.suppress(Exception):  # a thread will meet it, and report it
                        finish = self.joiner.start(job.session, job.group)
            finally:
                self._hand_over(job._replace(finish=finish))

    def _hand_over(self, job: _Job) -> None:
        with self._lock:
            (self._flying if job.finish else self._handed).append(job)
            if not job.finish or self._threads_wait or self.is_closed:
                self._changed.notify()

    def _work(self) -> None:
        while job := self._next_job():
            self._complete(job)
            self._wake(job.group)
            del job  # an idle thread must not keep a caller's arrays alive

    def _wake(self, group: Sequence[Request]) -> None:
        """Threads that ask again at once make one batch, and the first doesn't run off alone."""
        latches = [request.future for request in group if type(request.future) is Latch]
        if len(latches) <= max(1, len(self.queue)):  # or the next batch would wait for nothing
            wake(group, None)
            return
        wake([request for request in group if type(request.future) is not Latch], None)
        with self._lock:
            self._waking += 1
        wake_in_turn(latches)
        with self._lock:
            self._waking -= 1

    def _next_job(self) -> _Job | None:
        with self._changed:
            while not (job := self._waiting_job()):
                if self.is_closed and len(self._idle) == len(self._sessions):
                    self._changed.notify_all()
                    return None
                self._changed.wait()
            if self._threads_wait and (self._idle or self._flying):
                self._changed.notify()  # those who came during a waking have told nobody
            return job

    def _waiting_job(self) -> _Job | None:
        """A loop may have stopped, so whoever needs its sessions finishes its batches."""
        is_ours = self._threads_wait or self.is_closed
        if self._handed:
            return self._handed.popleft()
        if (is_ours or self.joiner.was_heavy) and (job := self._from_queue()):
            return job
        return self._flying.pop(0) if is_ours and self._flying else None

    def _complete(self, job: _Job) -> None:
        sizes = [len(job.group)]
        try:
            if not _has_finished(job):
                sizes = self.joiner.answer(job.session, job.group)
        finally:
            self._release(job, sizes)

    def _release(self, job: _Job, sizes: Sequence[int]) -> None:
        try:
            self._counters.answered(job.group, sizes, job.started, time.perf_counter())
        finally:
            with self._lock:
                self._idle.append(job.session)
                if self._threads_wait or self.is_closed:
                    self._changed.notify()


def _has_finished(job: _Job) -> bool:
    try:
        return bool(job.finish and job.finish())
    except Exception:  # whoever is at fault meets it again, in a thread
        return False
