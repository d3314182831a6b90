"""Choosing a way to upload, on a clock that the test winds."""

import pytest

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
        size = 100 if call % 2 == faster else 10
        race.run((way(0, size), way(1, size)), size)
    assert used == [0, 1] * 5 + [faster] * 4
    assert len(pending) == 4  # nothing is waited for once the race is over
