"""Threads that replay in a loop take turns, and no other thread waits for them."""

import types

import pytest

from gpuactors.services.frameworks._graphs import _turns

TURN, LONG_RUN = _turns._TURN_SECONDS, _turns._LONG_RUN


class Clock:
    now, slept = 1.0, 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now, self.slept = self.now + seconds, self.slept + seconds

    def replay(self, count, taking=TURN / 20, after=0.0, beside_another=True):
        """How long the thread slept. The other has always booked the next turn."""
        self.slept = 0.0
        for _ in range(count):
            began = self.now + after
            self.now = began + taking
            if beside_another:
                _turns._booked_until = self.now + TURN
            _turns.end_call(began)
        return self.slept


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(_turns, "time", clock := Clock())
    monkeypatch.setattr(_turns, "_thread", types.SimpleNamespace(run=_turns._Run()))
    monkeypatch.setattr(_turns, "_booked_until", 0.0)
    monkeypatch.setattr(_turns, "_has_gil", lambda: True)
    return clock


def test_a_loop_waits_once_for_each_turn_of_many_replays(clock):
    assert clock.replay(LONG_RUN) == pytest.approx(TURN)
    assert clock.replay(18) == 0
    assert clock.replay(2) == pytest.approx(TURN)


def test_a_loop_alone_never_waits(clock):
    assert clock.replay(1000, beside_another=False) == 0


def test_a_thread_that_does_much_else_never_waits(clock):
    assert clock.replay(1000, after=TURN / 10) == 0


def test_short_bursts_never_wait(clock):
    for _ in range(100):
        assert clock.replay(1, after=2 * TURN) + clock.replay(LONG_RUN - 2) == 0


def test_a_long_run_is_expected_again_only_once(clock):
    clock.replay(LONG_RUN)
    assert clock.replay(1, after=2 * TURN) == 0
    assert clock.replay(8) > 0
    assert clock.replay(1, after=2 * TURN) + clock.replay(8) == 0


def test_slow_replays_book_little_of_the_time(clock):
    clock.replay(LONG_RUN)
    assert clock.replay(100, taking=2 * TURN) < 26 * TURN


def test_nobody_waits_without_a_gil(clock, monkeypatch):
    monkeypatch.setattr(_turns, "_has_gil", lambda: False)
    assert clock.replay(1000) == 0
