"""The scheduler and the quarantine rule, with no thread or device."""

import heapq
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuactors.services.pool._quarantine import Quarantine
from gpuactors.services.pool._schedule import DeviceCapacity, Schedule, ScheduledJob


def devices(count, slots=1, memory=100):
    places = [DeviceCapacity(f"d{i}", slots, memory) for i in range(count)]
    return Schedule(places), *places


def add(schedule, **needs):
    entry = ScheduledJob(**needs)
    assert schedule.add(entry)
    return entry


def test_higher_priority_goes_first_then_first_come():
    schedule, a = devices(1)
    low, first, second, high = (
        add(schedule, priority=-1),
        add(schedule, memory=1),
        add(schedule, pin=a),
        add(schedule, priority=2),
    )
    for expected in high, first, second, low:
        assert schedule.take(0) == [expected]
        schedule.finish(expected)


def test_job_goes_to_whichever_device_is_free_first():
    schedule, _, b = devices(2)
    _, short, third = (add(schedule) for _ in range(3))
    schedule.take(0)
    schedule.finish(short)
    assert schedule.take(0) == [third]
    assert third.devices[0] is b


def test_jobs_spread_out_before_they_share():
    schedule, a, b = devices(2, slots=4)
    add(schedule), add(schedule)
    assert {entry.devices[0] for entry in schedule.take(0)} == {a, b}


def test_jobs_for_a_busy_device_hold_up_no_others():
    schedule, a, _ = devices(2)
    pinned = [add(schedule, pin=a) for _ in range(100)]
    free = add(schedule)
    assert schedule.take(0) == [pinned[0], free]


def test_big_job_holds_one_device_and_leaves_the_rest_in_use():
    schedule, a, b = devices(2, slots=4)
    on_a = add(schedule, memory=30, pin=a)
    add(schedule, memory=40, pin=b)
    big, small, too_many = (add(schedule, memory=size) for size in (90, 50, 50))
    weightless = add(schedule, pin=a)
    assert schedule.take(0)[2:] == [small, weightless]
    assert small.devices[0] is b
    schedule.finish(on_a)
    assert schedule.take(0) == [big]
    assert too_many.waits_for


@pytest.mark.parametrize("alone", [False, True])
def test_endless_small_jobs_do_not_starve_a_big_one(alone):
    schedule, *_ = devices(3, slots=4)
    size = 0 if alone else 25
    for _ in range(12):
        add(schedule, memory=size)
    running = schedule.take(0)
    big = ScheduledJob(memory=0 if alone else 100)
    big.alone = alone
    schedule.add(big)
    for _ in range(12):
        add(schedule, memory=size)
        schedule.finish(running.pop(0))
        running += schedule.take(0)
    assert big.devices


def test_job_that_fits_nowhere_is_refused():
    schedule, _ = devices(1)
    assert not schedule.add(ScheduledJob(memory=101))
    assert schedule.waiting == 0


def test_retry_waits_for_a_device_it_has_not_tried():
    schedule, a, b = devices(2)
    entry, other = add(schedule), add(schedule)
    schedule.take(0)
    schedule.finish(entry)
    entry.tried = (a,)
    schedule.add(entry)
    assert schedule.take(0) == []
    schedule.finish(other)
    assert schedule.take(0) == [entry]
    assert entry.devices[0] is b


def test_retiring_a_device_strands_only_jobs_that_needed_it():
    schedule, a, b = devices(2)
    pinned, retried = add(schedule, pin=b), ScheduledJob()
    retried.tried = (a,)
    schedule.add(retried)
    assert schedule.retire(b) == [pinned]
    assert schedule.take(0) == [retried]


def test_withdrawn_jobs_do_not_pile_up():
    schedule, _ = devices(1)
    kept = add(schedule, priority=-1)
    for _ in range(1000):
        assert schedule.withdraw(add(schedule))
    assert sum(map(len, schedule._queues.values())) < 100
    assert schedule.take(0) == [kept]


JOB = st.tuples(st.integers(-1, 1), st.sampled_from([0, 10, 60, 100]), st.integers(-4, 2))


@settings(max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(JOB, st.booleans(), st.integers(0, 9)), max_size=30), st.integers(1, 3))
def test_every_job_runs_once_and_nothing_is_oversubscribed(jobs, slots):
    schedule, *places = devices(3, slots)
    running, started, wanted = [], [], []

    def step(which):
        if running and which < 5:
            schedule.finish(running.pop(which % len(running)))
        taken = schedule.take(0)
        started.extend(taken)
        running.extend(taken)
        for place in places:
            here = [entry for entry in running if place in entry.devices]
            assert len(here) <= (1 if any(entry.alone for entry in here) else slots)
            assert sum(entry.memory for entry in here) <= place.memory
            assert all(entry.pin in (None, place) for entry in here)

    for (priority, memory, pin), alone, which in jobs:
        entry = ScheduledJob(priority, memory, places[pin] if pin >= 0 else None)
        entry.alone = alone
        schedule.add(entry)
        if which == 9:
            schedule.withdraw(entry)
        else:
            wanted.append(entry)
        step(which)
    while running:
        step(0)
    assert sorted(started, key=id) == sorted(wanted, key=id)
    assert schedule.waiting == 0


def simulate(count, jobs, fails, retries=0, failure_time=0):
    """A job takes a second, and a failure that long. Returns who was condemned, and who failed."""
    schedule, *places = devices(count)
    blame, condemned, failed = Quarantine(places), [], []
    index = {add(schedule): i for i in range(jobs)}
    now, ends = 0.0, []
    while schedule.waiting or ends:
        for entry in schedule.take(now):
            bad = fails(index[entry], entry.devices[0].name)
            heapq.heappush(
                ends,
                (
                    now + (failure_time if bad else 1 + index[entry] % 7 / 50),
                    index[entry],
                    bad,
                    entry,
                ),
            )
        rests = [place.rests_until for place in schedule.devices if place.rests_until > now]
        if rests and (not ends or min(rests) < ends[0][0]):
            now = min(rests)
            continue
        now, _, bad, entry = heapq.heappop(ends)
        schedule.finish(entry)
        place = entry.devices[0]
        for guilty in blame.failed(entry, place, now) if bad else blame.succeeded(entry, place):
            condemned.append(guilty.name)
            schedule.retire(guilty)
        if bad:
            entry.tried += (place,)
            if len(entry.tried) > retries or not schedule.add(entry):
                failed.append(index[entry])
    return sorted(condemned), failed


def test_devices_that_fail_everything_are_condemned_and_retries_lose_nothing():
    assert simulate(4, 100, lambda _, name: name in ("d1", "d2"), 2) == (["d1", "d2"], [])


def test_bad_device_does_not_swallow_the_queue_when_there_are_no_retries():
    condemned, failed = simulate(4, 1000, lambda _, name: name == "d1")
    assert condemned == ["d1"]
    assert len(failed) < 30


@pytest.mark.parametrize("retries", [0, 3])
@pytest.mark.parametrize(
    "bad", [range(1000), range(300, 310), range(300, 700), range(0, 1000, 2), range(0, 1000, 4)]
)
def test_jobs_that_fail_everywhere_condemn_no_device(bad, retries):
    condemned, failed = simulate(4, 1000, lambda job, _: job in bad, retries)
    assert (condemned, sorted(failed)) == ([], list(bad))


@pytest.mark.parametrize("failure_time", [0, 0.5, 1.06])
@pytest.mark.parametrize("count", [2, 3, 8])
def test_a_regular_pattern_of_bad_jobs_condemns_no_device(count, failure_time):
    def is_bad(job, _=None):
        return job > 200 and job % count == 1

    assert simulate(count, 2000, is_bad, 0, failure_time)[0] == []
    schedule, *places = devices(count)
    blame = Quarantine(places)
    for number in range(2000):  # One at a time, so that the devices take strict turns.
        add(schedule)
        [job] = schedule.take(number)
        schedule.finish(job)
        judge = blame.failed if is_bad(number) else lambda *both: blame.succeeded(*both[:2])
        assert judge(job, job.devices[0], number) == []


def test_a_stagger_runs_from_when_the_last_job_has_begun():
    schedule, *_ = devices(2)
    schedule.stagger, first, second = 1, add(schedule), add(schedule)
    assert (schedule.take(0), schedule.take(5)) == ([first], [])
    schedule.begun(5)
    assert (schedule.take(5.5), schedule.take(6)) == ([], [second])


def test_a_device_that_joins_takes_the_jobs_that_were_waiting():
    schedule, _ = devices(1)
    first, second = add(schedule), add(schedule)
    assert schedule.take(0) == [first]
    schedule.use([*schedule.devices, new := DeviceCapacity("new", 1, 100)])
    assert (schedule.take(0), second.devices[0]) == ([second], new)


@pytest.mark.parametrize("rate", [0.05, 0.5, 0.9])
def test_random_failures_condemn_no_device(rate):
    chance = random.Random(1)
    assert simulate(4, 5000, lambda *_: chance.random() < rate, 2)[0] == []


def test_a_job_of_several_devices_gets_them_all_at_once_and_is_not_starved():
    schedule, a, b, c = devices(3)
    first, second, _ = (add(schedule) for _ in range(3))
    schedule.take(0)
    pair, later = add(schedule, count=2), add(schedule)
    schedule.finish(first)
    assert schedule.take(0) == []
    schedule.finish(second)
    assert schedule.take(0) == [pair]
    assert pair.devices == (a, b)
    schedule.finish(pair)
    assert schedule.take(0) == [later]
    stranded = add(schedule, count=3)
    assert schedule.retire(c) == [stranded]


@given(st.randoms(), st.integers(1, 3))
@settings(deadline=None, max_examples=50)
def test_jobs_of_any_size_all_start_though_small_ones_keep_coming(chance, slots):
    schedule, *places = devices(4, slots)
    waiting = {
        add(schedule, count=chance.randint(1, 4), memory=chance.choice([0, 40, 100]))
        for _ in range(8)
    }
    running = []
    for _ in range(200):
        add(schedule, memory=chance.choice([0, 10]))
        running += schedule.take(0)
        waiting -= set(running)
        assert all(len(set(job.devices)) == job.count for job in running)
        assert all(place.free_slots >= 0 and place.free_memory >= 0 for place in places)
        schedule.finish(running.pop(0))
    assert not waiting


def test_a_job_waits_for_its_device_while_that_opens():
    device, schedule = DeviceCapacity("late", 1, 0), Schedule(can_grow=True)
    device.is_opening = True
    assert schedule.add(job := ScheduledJob(pin=device))
    assert schedule.take(0) == []
    device.is_opening = False
    assert (schedule.use([device]), schedule.take(0)) == ([], [job])


def test_a_job_of_several_devices_holds_those_of_one_machine():
    devices = [DeviceCapacity(name, 1, 0) for name in ("a0", "a1", "b0", "b1")]
    for device in devices:
        device.machine = device.name[0]
    schedule, running = Schedule(devices), [ScheduledJob(pin=one) for one in devices[::2]]
    for job in *running, (pair := ScheduledJob(count=2)), (small := ScheduledJob()), ScheduledJob():
        schedule.add(job)
    assert schedule.take(0) == [*running, small]
    (kept,) = [job for job in running if job.pin.machine != small.devices[0].machine]
    schedule.finish(kept)
    assert schedule.take(0) == [pair]
    assert [device.machine for device in pair.devices] == [kept.pin.machine] * 2
