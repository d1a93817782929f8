"""The runner's choice of cache, on sysfs trees built from recorded processors."""

import pytest

from gpuactors._native import Follower
from gpuactors.services.gpu import _caches

# Each CPU's level 3 cache, as in the machines recorded for util-linux's lscpu tests:
# x86_64-epyc_7451, x86_64-64cpu and x86_64-meteor_lake. In the last, two low-power cores have none.
EPYC_7451 = [cpu // 3 for cpu in range(48)] * 2
XEON_X7550 = [0, 1, 2, 3] * 16
CORE_ULTRA_185H = [0] * 20 + [None] * 2


@pytest.fixture
def caches(tmp_path):
    def read(layout, allowed=None):
        for cpu, last in enumerate(layout):
            sharers = ",".join(str(other) for other, cache in enumerate(layout) if cache == last)
            outer = [(2, sharers)] if last is None else [(2, cpu), (3, sharers)]
            for index, (level, shared) in enumerate([(1, cpu), (1, cpu), *outer]):
                folder = tmp_path / f"cpu{cpu}" / "cache" / f"index{index}"
                folder.mkdir(parents=True)
                (folder / "level").write_text(f"{level}\n")
                (folder / "shared_cpu_list").write_text(f"{shared}\n")
        return _caches.read_caches(tmp_path, allowed or range(len(layout)))

    return read


@pytest.mark.parametrize(
    ("layout", "allowed", "expected"),
    [
        (EPYC_7451, None, EPYC_7451),
        (XEON_X7550, None, XEON_X7550),
        (CORE_ULTRA_185H, None, [0] * 20 + [1] * 2),
        (EPYC_7451, {0, 1, 3, 6, 7}, [0, 0, -1, -1, -1, -1, 1, 1]),
        (EPYC_7451, {0, 1, 48}, []),
        (XEON_X7550, {0, 1, 2, 3}, []),
        ([], {0, 1}, []),
    ],
)
def test_allowed_cpus_are_grouped_by_their_last_cache(caches, layout, allowed, expected):
    assert caches(layout, allowed) == expected


def moves(follower, senders, own):
    return [to for cpu in senders if (to := follower.vote(cpu, own)) >= 0]


def test_the_runner_moves_only_for_a_clear_main_sender(caches):
    layout = caches(EPYC_7451)
    assert set(moves(Follower(layout), [3, 51, 3, 0] * 20, own=1)) == {1}
    assert moves(Follower(layout), [3, 0] * 50, own=1) == []
    assert moves(Follower(layout), [49] * 50, own=1) == []
    assert moves(Follower(layout), [99] * 50, own=1) == []


def test_following_can_be_turned_off(monkeypatch, tmp_path, caches):
    caches(EPYC_7451)
    monkeypatch.setattr(_caches, "_SYSFS", tmp_path)
    monkeypatch.setattr(_caches.os, "sched_getaffinity", lambda _: set(range(32)))
    assert _caches.caches_to_follow()
    monkeypatch.setenv("GPUACTORS_FOLLOW_SENDER", "0")
    assert _caches.caches_to_follow() == []
