"""A session whose shapes and addresses keep changing, on a real GPU."""

import itertools
import threading
import time

import numpy as np
import pytest

from engine_cache import BuildParams, InputError
from engine_cache.runtime import hot_shapes
from engine_cache.runtime.timing import time_runs
from tests.runtime.test_runtime import CLOSE, doubler, images, torch
from tests.support import conv_model, run_onnx
from tests.support.faults import PATIENCE

__all__ = ["torch"]
pytestmark = pytest.mark.gpu
RANGE = BuildParams(batch=(1, 4, 16))
_values = itertools.count()


def double(session, sizes):
    for size in sizes:
        x = np.full((size, 4), next(_values) % 1000, np.float32)
        np.testing.assert_array_equal(session.infer(x)["y"], 2 * x)


def replaying(session, sizes):
    return all(session._is_prompt(((size, 4),)) for size in sizes)


def repeat_until(is_done, work):
    end = time.monotonic() + PATIENCE
    while not is_done():
        assert time.monotonic() < end
        work()


def warm(session, sizes):
    repeat_until(lambda: replaying(session, sizes), lambda: double(session, sizes))


@pytest.mark.parametrize("profiles", [[(1, 4, 8)], [(1, 2, 3), (4, 8, 8)]])
def test_each_shape_gets_a_graph_and_every_answer_is_right(cache, profiles):
    sizes = 1, 3, 2, 8, 5
    wanted = [run_onnx(conv_model(), {"x": images(size, size)})["y"] for size in sizes]

    def run_all():
        for size, expected in zip(sizes, wanted, strict=True):
            np.testing.assert_allclose(session.infer(images(size, size))["y"], expected, **CLOSE)

    engine = cache.get(conv_model().SerializeToString(), BuildParams(profiles=profiles))
    with engine.load() as session:
        repeat_until(lambda: all(session._is_prompt(((n, 3, 8, 8),)) for n in sizes), run_all)
        run_all()
        with pytest.raises(InputError, match="9x3x8x8"):
            session.infer(images(9))
        run_all()


def test_one_shape_needs_no_thread_and_no_second_context(cache):
    with cache.get(doubler(), RANGE).load() as session:
        double(session, [3] * 50 + [5] * 50)
        assert replaying(session, [5])
        assert (session._lanes.ready, session._lanes._thread) == ({}, None)


def test_fixed_shapes_replay_a_graph_of_ours_until_the_context_is_lent(cache):
    with cache.get(doubler(), BuildParams(batch=3)).load() as session:
        double(session, [3] * 5)
        assert session._lanes.general.replay.is_recorded
        assert len(session._lanes._made) == 1
        context = session.context
        double(session, [3] * 5)
        assert session.context is context


def test_graphs_survive_buffers_that_grow(cache):
    params = BuildParams(batch=(1, 4, 2**16))
    with cache.get(doubler(), params).load() as session:
        warm(session, [1, 2])
        double(session, [2**16, 1, 2, 1, 2])
        warm(session, [1, 2, 2**16])


def test_a_restart_prepares_the_shapes_before_any_call(cache):
    engine = cache.get(doubler(), RANGE)
    with engine.load() as session:
        warm(session, [2, 7, 9])
    with engine.load() as session:
        wanted = {((size, 4),) for size in (2, 7, 9)}
        repeat_until(lambda: session._lanes.ready.keys() >= wanted, lambda: time.sleep(0.01))
        double(session, [2, 7, 9] * 4)
        assert replaying(session, [2, 7, 9])
        assert time_runs(session, {"x": np.ones((5, 4), np.float32)}, seconds=0.01)
        assert replaying(session, [5])


def test_new_shapes_replace_cold_ones_within_the_bound(cache, monkeypatch):
    monkeypatch.setattr(hot_shapes, "MOST_SHAPES", 2)
    with cache.get(doubler(), RANGE).load() as session:
        warm(session, [1, 2])
        warm(session, [3, 4])
        assert session._lanes.ready.keys() == {((3, 4),), ((4, 4),)}
        double(session, [1, 2, 3, 4])


def test_waiting_for_the_device_between_calls_never_fails(cache, torch):
    def work():
        double(session, range(1, 9))
        for _ in range(200):
            torch.cuda.synchronize()

    with cache.get(doubler(), RANGE).load() as session:
        repeat_until(lambda: replaying(session, range(1, 9)), work)


def test_device_tensors_at_changing_addresses_keep_the_graph(cache, torch):
    with cache.get(doubler(), RANGE).load() as session:
        tensors = [torch.full((2, 4), float(value), device="cuda") for value in range(40)]
        for value, tensor in enumerate(tensors):
            assert session.infer(tensor)["y"].numpy().tolist() == [[2 * value] * 4] * 2
        assert replaying(session, [2])
        assert session.context.get_tensor_address("x") not in [t.data_ptr() for t in tensors]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_outputs_go_where_the_caller_allocates_them(cache, torch, asynchronous):
    def allocate(spec, shape):
        torch.cuda._sleep(1_000_000)  # an engine that didn't wait would be overwritten
        return torch.full(shape, -1, dtype=getattr(torch, spec.dtype), device="cuda")

    stream = torch.cuda.current_stream() if asynchronous else None
    with cache.get(doubler(), RANGE).load() as session:
        tensors = [torch.full((1 + n % 3, 4), float(n), device="cuda") for n in range(60)]
        results = [session.infer(x, stream=stream, allocate=allocate)["y"] for x in tensors]
        assert all(map(torch.equal, results, [2 * x for x in tensors]))
        with pytest.raises(InputError, match=r"can't hold the output 'y'.*1x4"):
            session.infer(tensors[0], allocate=lambda spec, shape: tensors[1])


def test_a_lent_context_answers_every_shape(cache):
    with cache.get(doubler(), RANGE).load() as session:
        warm(session, [1, 2])
        context = session.context
        for size in [1, 2, 3] * 10:
            double(session, [size])
            assert tuple(context.get_tensor_shape("x")) == (size, 4)


def test_closing_ends_the_thread(cache):
    with cache.get(doubler(), RANGE).load() as session:
        double(session, [*range(1, 17)] * 4)
    assert "engine-cache-shapes" not in [thread.name for thread in threading.enumerate()]
