"""The parts of an upload that need no GPU: choosing a way, and staging in threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from engine_cache.runtime import transfers
from engine_cache.runtime.race import Race


@pytest.mark.parametrize("faster", [0, 1])
def test_the_way_that_costs_less_a_byte_stays_despite_a_slow_start(faster):
    now, pending, used = [0.0], [], []

    def way(number, size):
        def start():
            stall = 1e6 if number == faster and number not in used else 0
            pending.append(stall + size * (1 if number == faster else 2))
            used.append(number)

        return start

    def finish():
        now[0] += sum(pending)
        pending.clear()

    race = Race(finish, lambda: now[0])
    for call in range(14):
        size = 100 if call // 5 == faster else 10
        race.run((way(0, size), way(1, size)), size)
    assert used == [0] * 5 + [1] * 5 + [faster] * 4
    assert len(pending) == 4  # nothing is waited for once the race is over


def test_each_part_is_whole_when_it_is_announced():
    sources = list(np.random.default_rng(0).random((8, 2**18)))
    targets = list(np.zeros((8, 2**18)))
    for index, _ in enumerate(transfers._copy_each(targets, sources)):
        np.testing.assert_array_equal(targets[index], sources[index])
    assert index == 7


def test_a_copy_that_found_no_thread_does_not_spoil_a_later_call(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    staged = np.zeros((3, 2))
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(transfers, "_copiers", lambda pid: pool)
        with monkeypatch.context() as limit:
            limit.setattr(threading.Thread, "start", refuse)
            list(transfers._copy_each(list(staged), list(np.ones((3, 2)))))
        assert (staged == 1).all()
        staged[:] = 2
        pool.submit(int).result()  # and so whatever was queued before it
    assert (staged == 2).all()
