"""A context and a CUDA graph for each set of shapes that is in use.

Such a pair is a *lane*. A general context answers until the lane for some shapes is ready. A
thread makes lanes and compiles their kernels, but a graph is only ever recorded inside a caller's
own call: meanwhile CUDA would fail that caller's `torch.cuda.synchronize()`.
"""

import threading
import time
import weakref
from collections.abc import Callable, Sequence

from cuda.bindings import driver

from engine_cache.display import log
from engine_cache.errors import InputError
from engine_cache.runtime.cuda import Stream, call, free_and_total
from engine_cache.runtime.hot_shapes import Room, Shapes, Uses
from engine_cache.runtime.launch import Graphs, Launcher, size_of
from engine_cache.runtime.memory import DeviceBuffer, rounded
from engine_cache.runtime.plan import LoadedPlan
from engine_cache.spec import flavours

_MANY_CHANGES = 8  # of shape, each of which has cost the first context a new graph
_LEFT_FREE = 1 / 16  # of the GPU's memory
_HEAD_START_SECONDS = 0.5  # for a restart's first call
_QUIET_SECONDS = 5.0  # with nothing to make, after which the thread saves its work and ends
# A lazy context begins with the kernels of "none", and ends with those of "eager".
_GENERAL = {"lazy": "none"}
_SPECIAL = {"lazy": "eager"}


class Lanes:
    """Calls come one at a time, with the GPU current."""

    def __init__(
        self,
        plan: LoadedPlan,
        stream: Stream,
        specialization: str,
        graphs: bool,
        remembered: Sequence[Shapes],
        save: Callable[[Sequence[Shapes]], None],
    ) -> None:
        self.gpu, self._plan, self._stream, self._save = stream.gpu, plan, stream, save
        self._specialization, self._graphs = specialization, graphs
        self._scratch = DeviceBuffer(stream.gpu, plan.scratch_bytes)
        self.ready: dict[Shapes, Launcher] = {}
        self._refused: set[Shapes] = set()
        self._uses, self._fitting = Uses(remembered), Room()
        self._latest: Shapes | None = None
        self._changes = 0
        # A shape in an input's values, or one that the data decides, is no part of a graph.
        self._is_possible = graphs and not plan.on_host
        self._is_varied = self._is_possible and bool(remembered)
        # RTX's own graph takes 25 µs longer to launch. With fixed shapes it swaps no kernels.
        self._prefers_our_graph = (
            self._is_possible
            and flavours.records_own_graphs(plan.backend)
            and not any(-1 in spec.shape for spec in plan.inputs + plan.outputs)
        )
        self._at_once = self._is_lent = self._has_failed = False
        self._thread: threading.Thread | None = None
        self._wanted, self._stopping = threading.Event(), False
        self._next_general: Launcher | None = None
        self._retired: list[Launcher] = []
        self._made: weakref.WeakSet[Launcher] = weakref.WeakSet()
        self.general = self._general()
        if self._is_varied:
            self._start(_HEAD_START_SECONDS)

    def choose(self, shapes: Shapes) -> Launcher:
        """Return the context for a call."""
        if self._retired or self._next_general:
            self._tidy()
        if self._is_lent or not self._graphs:
            return self.general
        is_hot = self._uses.count(shapes)
        if lane := self.ready.get(shapes):
            return lane
        if self._at_once:
            return self._make_at_once(shapes) or self.general
        if not self._is_varied:
            self._changes += self._latest not in (None, shapes)
            self._latest, self._is_varied = shapes, self._changes >= _MANY_CHANGES
            is_hot = self._is_varied
        elif self._latest is None:  # a restart's first call has the machine to itself
            self._latest, is_hot = shapes, False
        has_work = self._is_possible or self.general.has_graphs
        if is_hot and self._is_varied and has_work and not self._has_failed:
            self._wanted.set()
            self._start(0)
        return self.general

    def renew_general(self, specialization: str | None = None) -> None:
        self._stream.synchronize()
        self._specialization = specialization or self._specialization
        with self._plan.changing:
            self.general = self._general()

    def make_at_once(self) -> bool:
        """From now on have callers wait for their lanes. Says whether there will be any."""
        self.stop()
        self._at_once = True
        self._is_possible &= None not in self.general.output_sizes
        return self._is_possible

    def settle(self) -> None:
        """Leave nothing to happen in the background, as a measurement needs."""
        if self._is_varied:
            self.make_at_once()

    def keep_to_general(self) -> None:
        """Use one context from now on, since the user has it."""
        self.clear()
        needs_another = self._is_varied or self._prefers_our_graph
        self._is_lent, self._is_varied, self._prefers_our_graph = True, False, False
        if needs_another:
            self.renew_general()

    def clear(self) -> None:
        """Drop the lanes. Those that are still needed will be made again."""
        self.stop()
        self._stream.synchronize()
        with self._plan.changing:
            self.ready, self._retired, self._next_general = {}, [], None

    def hot(self) -> list[Shapes]:
        return self._uses.worth_remembering(self.ready.copy()) if self._is_varied else []

    def stop(self) -> None:
        thread, self._stopping = self._thread, True
        self._wanted.set()
        if thread is not threading.current_thread():  # where a garbage collection may close us
            if thread:
                thread.join()
            self._stopping = False
            self._wanted.clear()

    def close(self) -> None:
        self.stop()
        driver.cuStreamSynchronize(self._stream.handle)
        with self._plan.changing:
            for launcher in [*self._made]:
                launcher.close()
            self.ready, self._retired, self._next_general = {}, [], None
            del self.general, self._scratch

    def _general(self) -> Launcher:
        way = self._specialization
        if self._is_varied:
            return self._launcher(_GENERAL.get(way, way) if self._is_possible else way, "none")
        if not self._graphs:
            return self._launcher(way, "none")
        if self._prefers_our_graph and (launcher := self._launcher(way, "ours")).can_be_recorded():
            return launcher
        by_rtx = flavours.records_own_graphs(self._plan.backend)
        return self._launcher(way, "rtx" if by_rtx else "ours")

    def _launcher(self, way: str, graphs: Graphs, stream: Stream | None = None) -> Launcher:
        launcher = Launcher(self._plan, stream or self._stream, self._scratch, way, graphs)
        self._made.add(launcher)
        return launcher

    def _tidy(self) -> None:
        if self._next_general:
            self._retired.append(self.general)
            self.general, self._next_general = self._next_general, None
        if self._plan.changing.acquire(blocking=False):  # a caller doesn't wait for a new lane
            try:
                self._stream.synchronize()  # a context must outlive its work
                self._retired.clear()
            finally:
                self._plan.changing.release()

    def _make_at_once(self, shapes: Shapes) -> Launcher | None:
        if self._is_possible and len(self.ready) < self._room():
            with self._plan.changing:
                self._add(shapes, _Rehearsal(self._stream))
        return self.ready.get(shapes)

    def _start(self, patience: float) -> None:
        if not (self._thread and self._thread.is_alive()):
            thread = threading.Thread(
                target=self._work, args=(patience,), name="engine-cache-shapes", daemon=True
            )
            try:
                thread.start()
                self._thread = thread
            except RuntimeError as error:  # the main thread has ended, or there are too many
                self._fail(error)

    def _work(self, patience: float) -> None:
        self._wanted.wait(patience)
        try:
            with self._stream.gpu:
                if self.general.has_graphs and not self._next_general and not self._stopping:
                    self._next_general = self._general()
                if self._make_what_is_wanted() and not self._stopping:
                    self._save(self.hot())  # a server that is killed never closes
        except Exception as error:  # nobody waits for this thread, and the general context answers
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._has_failed = True
        if not self._stopping:
            log.warning("New shapes will run without a CUDA graph of their own: %s", error)

    def _make_what_is_wanted(self) -> bool:
        rehearsal, has_made = _Rehearsal(self._stream), False
        while self._is_possible and not self._stopping:
            if change := self._uses.next_change(self.ready, self._refused, self._room()):
                shapes, coldest = change
                with self._plan.changing:
                    if coldest is not None:
                        self._retired.append(self.ready.pop(coldest))
                    self._add(shapes, rehearsal)
                has_made = True
            elif not self._wait_for_news():
                break
        return has_made

    def _wait_for_news(self) -> bool:
        time.sleep(0.02)  # shapes that find no room would keep this thread spinning
        self._wanted.clear()
        return not self._stopping and self._wanted.wait(_QUIET_SECONDS)

    def _room(self) -> int:
        free, total = free_and_total()
        return len(self.ready) if free < total * _LEFT_FREE else self._fitting.contexts

    def _add(self, shapes: Shapes, rehearsal: "_Rehearsal") -> None:
        way, before = self._specialization, free_and_total()[0]
        # Not on the callers' stream yet, where its set-up might land in another lane's graph.
        lane = self._launcher(_SPECIAL.get(way, way), "ours", rehearsal.stream)
        self._fitting.note(before - free_and_total()[0])
        try:
            lane.set_shapes(shapes)
        except InputError:
            self._refused.add(shapes)
            return
        if None in lane.output_sizes:
            self._is_possible = False
            return
        if self._plan.can_rehearse:
            rehearsal.run(lane, shapes)
        if not lane.can_be_recorded():
            lane = self._launcher(_SPECIAL.get(way, way), "rtx", rehearsal.stream)
            lane.set_shapes(shapes)
        lane.move_to(self._stream)
        self.ready[shapes] = lane


class _Rehearsal:
    """Runs a lane on zeros, with memory and a stream of its own, so that callers can go on."""

    def __init__(self, beside: Stream) -> None:
        self.stream = Stream(beside.gpu)
        self._memory: DeviceBuffer | None = None  # kept, since freeing it stalls every thread

    def run(self, lane: Launcher, shapes: Shapes) -> None:
        specs = zip((*lane.inputs, *lane.outputs), (*shapes, *lane.output_shapes), strict=True)
        sizes = {spec.name: rounded(size_of(spec, shape)) for spec, shape in specs}
        tensors, scratch = sum(sizes.values()), lane.scratch_needed()
        if self._memory is None or self._memory.size < tensors + scratch:
            self._memory = None
            self._memory = DeviceBuffer(self.stream.gpu, tensors + scratch)
        address = self._memory.address
        call(driver.cuMemsetD8Async, address, 0, tensors, self.stream.handle)
        for name, size in sizes.items():
            lane.bind(name, address)
            address += size
        lane.launch_aside(address, scratch)
