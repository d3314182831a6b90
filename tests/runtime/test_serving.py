"""`Engine.serve`. Each test runs on a GPU, and with onnxruntime in the session's place."""

import asyncio
import contextlib
import os
import random
import threading
import time
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

from engine_cache import (
    AccuracyError,
    BuildParams,
    Engine,
    EngineCache,
    GpuError,
    InputError,
    ParamsError,
    QueueFullError,
)
from engine_cache.runtime import feeds
from engine_cache.runtime.guard import Guard
from engine_cache.runtime.serving import waking
from tests.support import make_model, node
from tests.support.faults import PATIENCE, wait_until

CLOSE = {"rtol": 1e-2, "atol": 1e-2}
BATCH = BuildParams(batch=(1, 4, 8))
LENGTHS = BuildParams(shapes=dict.fromkeys(("ids", "mask"), ((1, 2), (4, 8), (8, 20))))
PAD = {"ids": 0, "mask": 0}


class CpuSession(contextlib.AbstractContextManager):
    def __init__(self, engine, model):
        self.inputs, self.outputs, self.engine = engine.inputs, engine.outputs, engine
        self.model, self._guard, self.is_closed, self.polls = model, None, False, 0

    def _twin(self):
        return CpuSession(self.engine, self.model)

    def _is_prompt(self, shapes):
        return True

    def _run_later(self, arrays):
        assert not self.is_closed
        return lambda: self._compute(arrays)

    def _is_done(self):
        self.polls += 1
        return self.polls % 3 == 0

    def infer(self, inputs):
        outputs = self._run(inputs)
        if self._guard:
            self._guard.check(inputs, outputs)
        return outputs

    def _run(self, inputs):
        assert not self.is_closed
        return self._compute(inputs)

    def _compute(self, inputs):
        feeds.choose_profile(self.inputs, [array.shape for array in inputs.values()])
        try:
            values = self.model.run(None, inputs)
        except Exception as error:
            raise InputError(f"The inputs don't fit the model together: {error}") from None
        return dict(zip([output.name for output in self.model.get_outputs()], values, strict=True))

    def _output_shapes(self, shapes):
        ones = {
            s.name: np.ones(shape, s.dtype) for s, shape in zip(self.inputs, shapes, strict=True)
        }
        return {name: array.shape for name, array in self._compute(ones).items()}

    def close(self):
        self.is_closed = True

    def __exit__(self, *error):
        self.close()


class Gated:
    """An engine whose runs wait while `gate` is clear, so that requests pile up."""

    serve = Engine.serve

    def __init__(self, engine, model, on_gpu):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.model = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self.engine, self.params, self.on_gpu = engine, engine.params, on_gpu
        self.manifest = engine.manifest
        self.gate, self.threads, self.guard = threading.Event(), [], None
        self.gate.set()

    def load(self, **how):
        return self.gated(
            self.engine.load(**how) if self.on_gpu else CpuSession(self.engine, self.model)
        )

    def gated(self, session):
        run, twin, is_prompt = session._run, session._twin, session._is_prompt
        session._guard, session._twin = self.guard, lambda: self.gated(twin())
        session._is_prompt = lambda shapes: self.gate.is_set() and is_prompt(shapes)

        def gated(*arguments):
            self.threads.append(threading.current_thread())
            assert self.gate.wait(PATIENCE)
            return run(*arguments)

        session._run = gated
        return session

    def require_right(self, requests, answers):
        for inputs, answer in zip(requests, answers, strict=True):
            for name, wanted in CpuSession(self.engine, self.model).infer(inputs).items():
                assert answer[name].shape == wanted.shape
                np.testing.assert_allclose(answer[name], wanted, **CLOSE)

    @contextlib.asynccontextmanager
    async def busy(self, server, inputs):
        """Keep the server's only session at work."""
        self.gate.clear()
        runs, task = len(self.threads), asyncio.create_task(server.ainfer(inputs))
        await asyncio.to_thread(wait_until, lambda: len(self.threads) > runs)
        try:
            yield
            await asyncio.sleep(0)  # lets new tasks reach the queue
        finally:
            self.gate.set()
        await task

    def at_once(self, server, requests):
        async def ask():
            async with self.busy(server, requests[0]):
                tasks = [asyncio.create_task(server.ainfer(each)) for each in requests]
            return await asyncio.gather(*tasks, return_exceptions=True)

        return asyncio.run(ask())


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return EngineCache(tmp_path_factory.mktemp("serving"), layers=())


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def build(request, shared_cache):
    def engine_of(model, params=BATCH):
        data = model.SerializeToString()
        return Gated(shared_cache.get(data, params), data, request.param == "gpu")

    return engine_of


def rowwise(*nodes, weights=None, batch="N"):
    return make_model(nodes, {"x": [batch, 4]}, {"y": [batch, 4]}, weights)


def linear(seed=0, batch="N"):
    weights = {"w": np.random.default_rng(seed).normal(size=(4, 4)).astype(np.float32)}
    return rowwise(node("MatMul", ["x", "w"], ["y"]), weights=weights, batch=batch)


def encoder(masked=True):
    """Word vectors, and their sum with or without regard to the mask."""
    nodes = [
        node("Gather", ["table", "ids"], ["found"]),
        node("Cast", ["mask"], ["real"], to=1),
        node("Unsqueeze", ["real", "last"], ["column"]),
        node("Mul", ["found", "column"], ["words"]),
        node("ReduceSum", ["words" if masked else "found", "along"], ["sum"], keepdims=0),
    ]
    table = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    inputs = {"ids": ("int64", ["N", "L"]), "mask": ("int64", ["N", "M"])}
    weights = {"table": table, "last": [2], "along": [1]}
    return make_model(nodes, inputs, {"words": ["N", "L", 4], "sum": ["N", 4]}, weights)


def rows(*counts, seed=0):
    generator = np.random.default_rng(seed)
    return [{"x": generator.normal(size=(count, 4)).astype(np.float32)} for count in counts]


def sentences(*lengths):
    ids = [np.random.default_rng(n).integers(1, 50, (1, n)) for n in lengths]
    return [{"ids": each, "mask": np.ones_like(each)} for each in ids]


def test_waiting_requests_are_joined_and_each_gets_its_own_rows(build):
    engine, requests = build(linear()), rows(1, 2, 6, 1, 1, 3, 2)
    with engine.serve(sessions=1) as server:
        answers = engine.at_once(server, requests)
    engine.require_right(requests, answers)
    assert all(answer["y"].base is None for answer in answers)
    stats = server.stats()
    assert stats.batch_sizes == {1: 1, 2: 1, 5: 1}  # 1+2+1+1+3 rows, and then 6+2
    assert (stats.requests, stats.failed, stats.waiting, stats.not_joined) == (8, 0, 0, None)
    assert 0 < stats.queue_seconds < stats.latency_seconds
    assert 0 < stats.queue_ms["p50"] < stats.latency_ms["p99"]


@pytest.mark.parametrize("count", [2, 5])
def test_callers_who_keep_coming_together_share_one_batch(build, count):
    async def ask():
        return await asyncio.gather(*map(server.ainfer, rows(*[1] * count)))

    with build(linear()).serve(sessions=1) as server:
        for _ in range(5):
            asyncio.run(ask())
        sizes = server.stats().batch_sizes
    assert sizes[count] == 4  # only the first group is taken for a lone request


def one_batch_of_threads(engine, server, requests):
    """Queue requests as threads do, behind another. Nobody is waiting on their latches yet."""
    engine.gate.clear()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(server.infer, requests[0])
        wait_until(lambda: engine.threads)
        queued = [server._submit(each, None) for each in requests]
        engine.gate.set()
    return queued


def test_threads_that_ask_again_while_their_batch_is_woken_share_the_next(build, monkeypatch):
    monkeypatch.setattr(waking, "_TURNS_SECONDS", PATIENCE)
    engine, requests, again = build(linear()), rows(1, 1, 1), []
    with engine.serve(sessions=1) as server:
        *early, last = one_batch_of_threads(engine, server, requests)
        for request in early:
            request.future.wait()
            again.append(server._submit(request.inputs, None))
        last.future.wait()
        assert server.stats().batch_sizes[1] == 1
        for request in again:
            request.future.wait()
        assert server.stats().batch_sizes == {1: 1, 2: 1, 3: 1}
    engine.require_right(requests[:2], [request.outcome for request in again])


@pytest.mark.parametrize("wake_next", [waking._wake_next, deque.popleft], ids=["never", "midway"])
def test_a_thread_that_fails_to_wake_the_next_holds_up_no_other(build, monkeypatch, wake_next):
    monkeypatch.setattr(waking, "_wake_next", wake_next)
    engine, requests = build(linear()), rows(1, 1, 1)
    with engine.serve(sessions=1) as server:
        queued = one_batch_of_threads(engine, server, requests)
        assert all(request.future._lock.acquire(timeout=PATIENCE) for request in queued)
        engine.require_right(requests[1:], [server.infer(requests[1]), queued[2].outcome])


def test_a_batch_that_is_waiting_starts_without_those_who_are_being_woken(build, monkeypatch):
    monkeypatch.setattr(waking, "_TURNS_SECONDS", 2 * PATIENCE)
    engine = build(linear())
    with engine.serve(sessions=1) as server:
        *_, third, fourth = one_batch_of_threads(engine, server, rows(4, 4, 4, 4))
        third.future.wait(PATIENCE)
        fourth.future.wait(PATIENCE)
        engine.require_right([fourth.inputs], [fourth.outcome])


def test_a_lone_request_runs_at_once_in_its_own_thread(build):
    engine, (request,) = build(linear()), rows(5)
    with engine.serve() as server:
        engine.require_right([request], [server.infer(request["x"])])
    assert engine.threads == [threading.current_thread()]


MIXERS = {
    "softmax": rowwise(node("Softmax", ["x"], ["y"], axis=0)),
    "faint mean": rowwise(
        node("ReduceMean", ["x"], ["mean"], axes=[0]),
        node("Mul", ["mean", "little"], ["bit"]),
        node("Add", ["x", "bit"], ["y"]),
        weights={"little": np.float32(1e-4)},
    ),
    "floor below the loudest": rowwise(
        node("Abs", ["x"], ["level"]),
        node("ReduceMax", ["level"], ["top"]),
        node("Mul", ["top", "share"], ["floor"]),
        node("Max", ["level", "floor"], ["y"]),
        weights={"share": np.float32(1e-3)},
    ),
    "batch size": rowwise(
        node("Shape", ["x"], ["rows"], end=1),
        node("Cast", ["rows"], ["count"], to=1),
        node("Div", ["x", "count"], ["y"]),
    ),
}


def unrecorded(engine):
    """As an earlier release built it."""
    engine.manifest = {name: value for name, value in engine.manifest.items() if name != "rows"}
    return engine


def test_a_model_that_mixes_rows_only_for_rare_inputs_is_never_joined(build, caplog):
    model = rowwise(
        node("ReduceMax", ["x"], ["top"], name="loudest"),
        node("Sub", ["top", "range"], ["floor"]),
        node("Max", ["x", "floor"], ["y"]),
        weights={"range": np.float32(80)},
    )
    engine, requests = build(model), rows(*[1] * 24)
    requests[-1]["x"] += 1000  # in the third batch, which no audit would see
    with engine.serve(sessions=1) as server:
        engine.require_right(requests, engine.at_once(server, requests))
    assert "node 'loudest' (ReduceMax) mixes the rows" in server.stats().not_joined
    assert caplog.text.count(server.stats().not_joined) == 1
    with pytest.raises(ParamsError, match="not independent: node 'loudest'"):
        engine.serve(independent_rows=True)


@pytest.mark.parametrize(("vouched", "sizes"), [(False, {1: 4}), (True, {1: 1, 3: 1})])
def test_an_engine_with_no_record_is_joined_only_on_the_users_word(build, vouched, sizes):
    engine, requests = unrecorded(build(linear())), rows(1, 1, 1)
    with engine.serve(sessions=1, independent_rows=vouched) as server:
        engine.require_right(requests, engine.at_once(server, requests))
    assert server.stats().batch_sizes == sizes
    assert vouched or "add independent_rows=True" in server.stats().not_joined


@pytest.mark.parametrize("name", MIXERS)
def test_audits_find_mixing_in_a_model_that_was_vouched_for(build, caplog, name):
    engine, requests = unrecorded(build(MIXERS[name])), rows(*[1, 2] * 12)
    with engine.serve(sessions=1, independent_rows=True) as server:
        engine.require_right(requests, engine.at_once(server, requests))
    assert server.stats().batch_sizes == {1: 25}
    assert "output 'y' depends on" in server.stats().not_joined
    assert caplog.text.count("Requests are not joined") == 1


def test_requests_of_zeros_hide_no_mixing(build):
    engine = unrecorded(build(MIXERS["faint mean"]))
    with engine.serve(sessions=1, independent_rows=True) as server:
        engine.at_once(server, [{"x": np.zeros((1, 4), np.float32)}] * 3)
    assert server.stats().not_joined


def test_a_fixed_batch_is_served_one_by_one(build):
    engine, requests = build(linear(batch=1), BuildParams()), rows(1, 1, 1)
    with engine.serve(sessions=1) as server:
        engine.require_right(requests, engine.at_once(server, requests))
    assert server.stats().not_joined == "Requests are not joined: the engine's batch is fixed."
    with pytest.raises(ParamsError, match=r"batch is fixed\.\s+To run them one by one instead"):
        engine.serve(pad={"x": 0})


def test_a_batch_on_another_axis_and_an_input_that_rows_share(build):
    nodes = [
        node("Mul", ["x", "gain"], ["scaled"]),
        node("Add", ["state", "scaled"], ["next"]),
    ]
    inputs = {"x": ["N", 4], "state": [2, "N", 4], "gain": [1]}
    shapes = {"x": ((1, 4), (4, 4), (8, 4)), "state": ((2, 1, 4), (2, 4, 4), (2, 8, 4))}
    engine = build(make_model(nodes, inputs, {"next": [2, "N", 4]}), BuildParams(shapes=shapes))
    requests = [
        {**each, "state": np.stack([each["x"], -each["x"]]), "gain": np.float32([index % 2 + 2])}
        for index, each in enumerate(rows(1, 2, 2, 1, 2))
    ]
    with engine.serve(sessions=1) as server:
        engine.require_right(requests, engine.at_once(server, requests))
    assert server.stats().batch_sizes == {1: 1, 2: 1, 3: 1}


@pytest.mark.parametrize(("pad", "sizes"), [(None, {1: 3, 2: 1}), (PAD, {1: 1, 4: 1})])
def test_unequal_lengths_are_joined_only_with_pad_and_are_cut_back(build, pad, sizes):
    engine, requests = build(encoder(), LENGTHS), sentences(5, 19, 2, 5)
    with engine.serve(sessions=1, pad=pad) as server:
        engine.require_right(requests, engine.at_once(server, requests))
    assert server.stats().batch_sizes == sizes


def test_padding_that_changes_the_result_is_given_up(build):
    engine, requests = build(encoder(masked=False), LENGTHS), sentences(*[3, 9] * 20)
    with engine.serve(sessions=1, pad=PAD) as server:
        engine.require_right(requests, engine.at_once(server, requests))
    assert "unequal shape are not joined: the output 'sum'" in server.stats().not_joined
    assert server.stats().batch_sizes[8] == 2  # equal lengths still are


def test_more_padding_than_ever_before_is_audited(build):
    params = BuildParams(shapes=dict.fromkeys(("ids", "mask"), ((1, 2), (4, 8), (8, 2048))))
    engine = build(encoder(masked=False), params)

    def ones(*lengths):
        return [dict.fromkeys(("ids", "mask"), np.ones((1, n), np.int64)) for n in lengths]

    with engine.serve(sessions=1, pad=PAD) as server:
        for _ in range(2):  # so little padding passes for rounding
            engine.at_once(server, ones(2048, 2047))
        assert server.stats().batch_sizes[2] == 2
        engine.require_right(requests := ones(2048, 2), engine.at_once(server, requests))


def test_a_fault_of_the_gpu_reaches_each_caller(build):
    engine, requests = build(linear()), rows(1, 2)

    def ruined(*_):
        raise GpuError("CUDA failed.")

    async def ask(server):
        async with engine.busy(server, requests[0]):
            (session,) = server._dispatcher._sessions
            session._output_shapes = session.infer = ruined
            answers = asyncio.gather(*map(server.ainfer, requests), return_exceptions=True)
        return await asyncio.wait_for(answers, PATIENCE)

    with engine.serve(sessions=1) as server:
        assert [type(error) for error in asyncio.run(ask(server))] == [GpuError] * 2


def test_a_bad_request_fails_alone(build):
    engine, good = build(encoder(), LENGTHS), sentences(4, 7)
    bad = [
        {"ids": good[0]["ids"], "mask": good[1]["mask"]},  # which padding would hide
        {**good[0], "ids": good[0]["ids"].astype(np.int32)},
        {"ids": good[0]["ids"]},
        *sentences(1, 21),
    ]
    with engine.serve(sessions=1, pad=PAD) as server:
        first, *errors, last = engine.at_once(server, [good[0], *bad, good[1]])
    engine.require_right(good, [first, last])
    assert [type(error) for error in errors] == [InputError] * 5
    assert (server.stats().requests, server.stats().failed) == (8, 5)
    assert server.stats().batch_sizes[2] == 1


def test_an_overflow_fails_only_its_request_even_beside_a_nan_input(build):
    engine, (good, huge, unknown) = build(rowwise(node("Exp", ["x"], ["y"]))), rows(1, 1, 1)
    huge["x"][0, 0], unknown["x"][0, 0], engine.guard = 1e4, np.nan, Guard(lambda _: {}, None)
    with engine.serve(sessions=1) as server:
        answers = engine.at_once(server, [good, huge, unknown])
    engine.require_right([good, unknown], answers[::2])
    assert isinstance(answers[1], AccuracyError)
    assert server.stats().batch_sizes[3] == 1


def test_the_queue_is_bounded_and_a_cancelled_request_makes_room(build):
    engine, requests = build(linear()), rows(1, 1, 1, 1)

    async def ask(server):
        async with engine.busy(server, requests[0]):
            tasks = [asyncio.create_task(server.ainfer(each)) for each in requests[:3]]
            await asyncio.sleep(0)
            with pytest.raises(QueueFullError, match="3 requests are waiting"):
                await server.ainfer(requests[3])
            tasks.pop(1).cancel()
            tasks.append(asyncio.create_task(server.ainfer(requests[3])))
        return await asyncio.gather(*tasks)

    with engine.serve(sessions=1, max_queue=3) as server:
        engine.require_right([requests[0], *requests[2:]], asyncio.run(ask(server)))
    assert (server.stats().rejected, server.stats().cancelled, server.stats().requests) == (1, 1, 4)


def test_closing_answers_those_who_wait_and_refuses_others(build):
    engine, requests = build(linear()), rows(1, 2, 3)
    server = engine.serve(sessions=1)
    engine.gate.clear()
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(server.infer, requests)
        wait_until(lambda: server.stats().waiting == 2)
        closing = pool.submit(server.close)
        wait_until(lambda: server._is_closed)
        with pytest.raises(GpuError, match="closed"):
            server.infer(requests[0])
        engine.gate.set()
        closing.result(PATIENCE)
    engine.require_right(requests, list(answers))
    assert "engine-cache-serve" not in [thread.name for thread in threading.enumerate()]


def test_swaps_under_load_lose_no_request(build):
    engines, stop = [build(linear(seed)) for seed in (0, 1)], threading.Event()

    def engine_behind(inputs, answer):
        results = [engine.model.run(None, inputs)[0] for engine in engines]
        return [np.allclose(answer["y"], each, **CLOSE) for each in results].index(True)

    def from_a_thread(seed):
        seen = set()
        while not stop.is_set():
            (inputs,) = rows(seed % 3 + 1, seed=(seed := seed + 7))
            seen.add(engine_behind(inputs, server.infer(inputs)))
        return seen

    async def with_cancellations():
        chance = random.Random(0)
        while not stop.is_set():
            requests = rows(*[1] * 8, seed=chance.randrange(1000))
            tasks = [asyncio.create_task(server.ainfer(each)) for each in requests]
            await asyncio.sleep(chance.random() / 1000)
            tasks[0].cancel()
            for inputs, task in zip(requests[1:], tasks[1:], strict=True):
                engine_behind(inputs, await task)

    with engines[0].serve() as server, ThreadPoolExecutor(7) as pool:
        try:
            loop = pool.submit(asyncio.run, with_cancellations())
            threads = pool.map(from_a_thread, range(6))
            for engine in (engines[1], engines[0], engines[1]):
                enough = server.stats().requests + 200
                wait_until(lambda: server.stats().requests > enough or loop.done())  # noqa: B023
                server.swap(engine)
        finally:
            stop.set()
        loop.result(PATIENCE)
        assert set().union(*threads) == {0, 1}
        (last,) = rows(1)
        assert engine_behind(last, server.infer(last)) == 1
    assert (server.stats().failed, server.stats().not_joined) == (0, None)


def test_a_swap_that_fails_leaves_the_old_engine_serving(build):
    engine, requests = build(encoder(), LENGTHS), sentences(4)
    with engine.serve(pad=PAD) as server:
        with pytest.raises(ParamsError, match="no input 'ids'"):
            server.swap(build(linear()))
        engine.require_right(requests, [server.infer(requests[0])])


def test_the_batch_is_filled_up_to_a_profile(build):
    profiles = [{"x": ((size, 4),) * 3} for size in (1, 8)]
    engine, requests = build(linear(), BuildParams(profiles=profiles)), rows(1, 1, 1)
    with engine.serve(sessions=1) as server:
        engine.require_right(requests, engine.at_once(server, requests))
    assert server.stats().batch_sizes == {1: 1, 3: 1}


@pytest.mark.parametrize("build", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pad": {"IDS": 0}}, "Did you mean 'ids'"),
        ({"pad": {"ids": 0.5}}, "0.5 is no int64"),
        ({"pad": {"ids": 10**400}}, "is no int64"),
        ({"pad": {"ids": "0"}}, "is no int64"),
        ({"pad": 0}, "Give a value for each input"),
        ({"max_queue": 0}, "Bad max_queue"),
        ({"independent_rows": "maybe"}, "Bad independent_rows"),
        ({"cuda_graphs": "maybe"}, "Bad cuda_graphs"),
        ({"sessions": 0}, "Bad sessions"),
    ],
)
def test_bad_settings_are_refused(build, settings, message):
    with pytest.raises(ParamsError, match=message):
        build(encoder(), LENGTHS).serve(**settings)


@pytest.mark.parametrize("build", ["cpu"], indirect=True)
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_does_not_hang(build):
    with build(linear()).serve() as server:
        if not (child := os.fork()):
            try:
                server.infer(rows(1)[0])
            except GpuError as error:
                server.close()
                os._exit("fork" not in str(error))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0


def warmed(server, engine):
    """Get past the audits and the first graphs, after which a loop starts batches itself."""

    async def ask():
        for _ in range(40):
            await asyncio.gather(*map(server.ainfer, rows(1, 1, 1, 1)))
        while True:
            runs = len(engine.threads)
            for _ in range(20):
                await server.ainfer(*rows(1))
            if len(engine.threads) == runs:
                return

    asyncio.run(asyncio.wait_for(ask(), PATIENCE))
    return server


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [True, False])
def test_every_session_obeys_cuda_graphs(cache, graphs):
    """In a cache of its own: remembered shapes would get their graphs later, from a thread."""
    engine = cache.get(linear().SerializeToString(), BATCH)
    with engine.serve(cuda_graphs=graphs) as server:
        for session in server._dispatcher._sessions:
            for _ in range(10):
                session.infer(*rows(1))
            assert session._is_prompt(((1, 4),)) == graphs


@pytest.mark.gpu
def test_two_sessions_never_launch_through_tensorrt_at_once(shared_cache, monkeypatch):
    from engine_cache.runtime.launch import Launcher

    enqueue, inside, overlaps = Launcher._enqueue, [], []

    def watched(launcher):
        inside.append(launcher)
        time.sleep(0.001)
        overlaps.append(len(inside))
        enqueue(launcher)
        inside.remove(launcher)

    engine = shared_cache.get(linear().SerializeToString(), BATCH)
    with engine.serve(cuda_graphs=False) as server, ThreadPoolExecutor(4) as pool:
        monkeypatch.setattr(Launcher, "_enqueue", watched)
        list(pool.map(server.infer, rows(*[8, 5] * 50)))
    assert set(overlaps) == {1}


@pytest.mark.gpu
def test_an_error_that_is_kept_holds_no_gpu_memory(shared_cache):
    with shared_cache.get(encoder().SerializeToString(), LENGTHS).serve(sessions=1) as server:
        scratch = weakref.ref(server._dispatcher._sessions[0]._lanes._scratch)
        with pytest.raises(InputError) as kept:
            server.infer({"ids": np.ones((1, 5), np.int64), "mask": np.ones((1, 7), np.int64)})
    assert "don't fit the model together" in str(kept.value)
    assert scratch() is None


def test_a_batch_that_would_keep_a_loop_waiting_goes_to_a_thread(build):
    engine = build(linear())
    with engine.serve(sessions=1) as server:
        server._dispatcher._sessions[0]._run_later = lambda arrays: None
        engine.require_right(requests := rows(1), [asyncio.run(server.ainfer(*requests))])
    assert [thread.name for thread in engine.threads] == ["engine-cache-serve"]


def test_a_loop_runs_light_batches_with_no_thread(build):
    engine = build(linear())
    requests = rows(1, 1, 1, 1)

    async def ask():
        while True:
            runs = len(engine.threads)
            engine.require_right(requests, await asyncio.gather(*map(server.ainfer, requests)))
            if len(engine.threads) == runs:
                return

    with warmed(engine.serve(), engine) as server:
        asyncio.run(asyncio.wait_for(ask(), PATIENCE))


@pytest.mark.parametrize("then", ["a thread asks", "it is closed", "another loop asks"])
def test_a_batch_whose_loop_has_stopped_holds_nobody_up(build, then):
    engine, loop = build(linear()), asyncio.new_event_loop()
    with contextlib.closing(loop), warmed(engine.serve(sessions=1), engine) as server:
        tasks = [loop.create_task(server.ainfer(each)) for each in rows(1, 1, 1)]
        loop.call_soon(loop.stop)
        loop.run_forever()
        assert server._dispatcher._flying
        if then == "a thread asks":
            engine.require_right(rows(2), [server.infer(*rows(2))])
        elif then == "another loop asks":
            engine.require_right(rows(2), [asyncio.run(server.ainfer(*rows(2)))])
        else:
            server.close()
        answers = [loop.run_until_complete(task) for task in tasks]
    engine.require_right(rows(1, 1, 1), answers)


def test_a_dropped_server_ends_its_threads(build):
    server = build(linear()).serve()
    workers = server._dispatcher._workers
    del server
    wait_until(lambda: not any(worker.is_alive() for worker in workers))
