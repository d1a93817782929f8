"""The runner's choice of cache, on sysfs trees written after some real processors' layouts."""

import pytest

from gpuactors._native import Follower
from gpuactors.services.gpu import _caches

# For each CPU, the shared_cpu_list of its level 3 cache.
EPYC_7302P = [
    f"{c % 16 // 2 * 2}-{c % 16 // 2 * 2 + 1},{c % 16 // 2 * 2 + 16}-{c % 16 // 2 * 2 + 17}"
    for c in range(32)
]
RYZEN_5950X = ["0-7,16-23" if cpu % 16 < 8 else "8-15,24-31" for cpu in range(32)]
INTERLEAVED_SOCKETS = ["0,2,4,6" if cpu % 2 == 0 else "1,3,5,7" for cpu in range(8)]
ONE_CACHE = ["0-7"] * 8


@pytest.fixture
def caches(tmp_path):
    def read(layout, allowed=None):
        for cpu, sharers in enumerate(layout):
            for index, (level, shared) in enumerate([(1, cpu), (1, cpu), (2, cpu), (3, sharers)]):
                folder = tmp_path / f"cpu{cpu}" / "cache" / f"index{index}"
                folder.mkdir(parents=True)
                (folder / "level").write_text(f"{level}\n")
                (folder / "shared_cpu_list").write_text(f"{shared}\n")
        return _caches.read_caches(tmp_path, allowed or range(len(layout)))

    return read


@pytest.mark.parametrize(
    ("layout", "allowed", "expected"),
    [
        (RYZEN_5950X, None, ([0] * 8 + [1] * 8) * 2),
        (EPYC_7302P, None, [cpu // 2 for cpu in range(16)] * 2),
        (INTERLEAVED_SOCKETS, None, [0, 1] * 4),
        (EPYC_7302P, {0, 1, 2, 4, 5}, [0, 0, -1, -1, 1, 1]),
        (RYZEN_5950X, {0, 1, 16}, []),
        (ONE_CACHE, None, []),
        ([], {0, 1}, []),
    ],
)
def test_allowed_cpus_are_grouped_by_their_last_cache(caches, layout, allowed, expected):
    assert caches(layout, allowed) == expected


def moves(follower, senders, own):
    return [to for cpu in senders if (to := follower.vote(cpu, own)) >= 0]


def test_the_runner_moves_only_for_a_clear_main_sender(caches):
    layout = caches(RYZEN_5950X)
    assert set(moves(Follower(layout), [9, 25, 9, 0] * 20, own=1)) == {1}
    assert moves(Follower(layout), [9, 0] * 50, own=1) == []
    assert moves(Follower(layout), [17] * 50, own=1) == []
    assert moves(Follower(layout), [99] * 50, own=1) == []


def test_following_can_be_turned_off(monkeypatch, tmp_path, caches):
    caches(RYZEN_5950X)
    monkeypatch.setattr(_caches, "_SYSFS", tmp_path)
    monkeypatch.setattr(_caches.os, "sched_getaffinity", lambda _: set(range(32)))
    assert _caches.caches_to_follow()
    monkeypatch.setenv("GPUACTORS_FOLLOW_SENDER", "0")
    assert _caches.caches_to_follow() == []
