"""The timing of a split, on a clock that only the timed calls move."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from engine_cache.builder import contest
from engine_cache.spec.tensors import TensorSpec
from engine_cache.spec.values import ShapeRange


@pytest.fixture
def race(monkeypatch):
    """Return a function of each side's seconds by call, and of how many calls compile kernels."""
    state = SimpleNamespace(now=0.0, calls=0)
    monkeypatch.setattr(contest, "time", SimpleNamespace(monotonic=lambda: state.now))

    def run(parts, whole, compiling=0, wait=0):
        parts, whole = (itertools.chain(s, itertools.repeat(s[-1])) for s in (parts, whole))

        def run_parts():
            state.now += next(parts)
            state.calls += 1

        def run_whole():
            state.now += next(whole)

        rounds = contest.contest(run_parts, run_whole, lambda: min(state.calls, compiling), wait)
        return rounds, state.now

    return run


def test_calls_that_compile_kernels_do_not_decide(race):
    rounds, _ = race([1.0] * 30 + [0.01], [0.04], compiling=30)
    assert rounds.parts_win


def test_a_tie_goes_to_onnxruntime(race):
    assert not race([0.039], [0.04])[0].parts_win


def test_a_busy_moment_decides_for_neither_side(race):
    assert race([0.2] * 9 + [0.01], [0.04])[0].parts_win
    assert not race([0.05], [0.2] * 6 + [0.04])[0].parts_win


@pytest.mark.parametrize(("compiling", "most_seconds"), [(0, 4), (10**9, 61)])
def test_a_slower_split_loses_in_good_time(race, compiling, most_seconds):
    rounds, seconds = race([0.05], [0.04], compiling)
    assert not rounds.parts_win and seconds < most_seconds


def test_a_split_that_waits_at_each_new_size_loses_at_once(race):
    rounds, seconds = race([0.01], [0.1], compiling=10**9, wait=4)
    assert not rounds.parts_win and seconds < 2
    assert race([0.01], [0.1], wait=0.02)[0].parts_win


@pytest.mark.parametrize(
    ("by_size", "most", "wait"), [([9, 4, 5], 3000, 4), ([9, 4, 5], 10, 0.04), ([9, 4, 0], 3000, 0)]
)
def test_the_wait_is_what_every_new_size_costs(monkeypatch, by_size, most, wait):
    clock, costs, seen = SimpleNamespace(now=0), iter(by_size), set()
    monkeypatch.setattr(contest, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def infer(feeds):
        clock.now += 1 + (0 if feeds["x"].shape in seen else next(costs))
        seen.add(feeds["x"].shape)

    spec = TensorSpec("x", "float32", (2, -1), (ShapeRange((2, 1), (2, 5), (2, most)),), "chw")
    engine = contest.NewSizes(infer, [spec])
    for size in (5, 5, 6, 5, 7):
        assert not engine.has_seen_enough
        engine.run({"x": np.zeros((2, size))})
    assert engine.has_seen_enough and engine.wait == pytest.approx(wait)
