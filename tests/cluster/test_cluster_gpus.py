"""Workers that each have simulated GPUs of their own."""

import json
import os
from pathlib import Path

import pytest

import held_jobs as held
from simulated.machine import GIB, Card, Process
from support import PATIENCE, until


@pytest.fixture
def add(cluster, simulate):
    """Start a worker on a new machine, whose claims are its own."""

    def add(name, *cards, **settings):
        machine = simulate(*cards, **settings)
        machine.env["GPUACTORS_CLAIMS"] = f"{name} of {os.getpid()}"
        cluster.add(name, env=machine.env)
        return machine

    return add


@pytest.fixture
def start(start_run):
    def start(name, lines, *options, env=None):
        Path(name).write_text("\n".join(lines))
        with open(f"{name}.err", "w") as errors:
            return start_run(name, *options, env=os.environ | (env or {}), stderr=errors)

    return start


def report(process):
    jobs = json.loads(process.communicate(timeout=PATIENCE)[0])
    assert {(job["outcome"], job["attempts"]) for job in jobs} == {("succeeded", 1)}
    return [job["devices"] for job in jobs]


def test_each_job_computes_on_its_own_card_and_no_worker_opens_any(cluster, add, make):
    machines = {"a": add("a", Card(), Card()), "b": add("b", Card(memory=16 * GIB))}
    cluster.add("cpu", env={"CUDA_VISIBLE_DEVICES": ""})
    pool = make(cluster, "all")

    def total(gpu):
        return os.environ["CUDA_VISIBLE_DEVICES"], gpu.zeros(4, "int32").download().result().sum()

    places = {("a", 0), ("a", 1), ("b", 0)}
    expected = {cluster.device(name, f"cuda:{n}"): (str(n), 0) for name, n in places}
    assert pool.broadcast(total).result() == expected
    for name, machine in machines.items():
        assert cluster.workers[name].pid not in machine.contexts()
    assert pool.options(memory="12G").spawn(lambda _: os.environ["WORKER"]).result() == "b"
    assert pool.options(gpus=2).spawn(lambda _: os.environ["WORKER"]).result() == ["a", "a"]


def test_workers_that_see_the_same_cards_offer_each_once(cluster, add, make):
    cluster.add("b", env=add("a", Card(), Card()).env)
    pool = make(cluster, "all")
    (first,) = {name.partition("/")[0] for name in pool.devices}
    cluster.workers[first[-1]].kill()
    other = "b" if first[-1] == "a" else "a"
    until(lambda: pool.devices == [cluster.device(other, f"cuda:{n}") for n in (0, 1)])


def test_a_run_goes_round_a_card_that_another_program_uses(cluster, add, start):
    busy = add("a", Card(), others=[Process(card=0, name="render")])
    add("b", Card())
    lines = [f"bash -c '{held.line(name)}'" for name in "xy"]
    run = start("jobs", lines, "--scheduler", cluster.address)
    until(lambda: "(render)" in Path("jobs.err").read_text())
    assert [worker for worker, _ in until(lambda: held.starts("x") + held.starts("y"))] == ["b"]
    busy.change(others=[])
    held.started("x"), held.started("y")
    held.release("x", "y")
    assert sorted(report(run)) == [[cluster.device(name, "cuda:0")] for name in "ab"]


def test_memory_counts_other_programs_on_the_worker(cluster, add, make):
    machine = add("a", Card(), others=[Process(card=0, memory=5 * GIB)])
    pool = make(cluster, "all")
    large = pool.options(memory="6G").command(["touch", "large"])
    pool.options(priority=-1).command(["true"]).result(PATIENCE)
    assert not Path("large").exists()
    machine.change(others=[])
    large.result(PATIENCE)


def test_a_run_from_afar_takes_turns_with_one_on_the_machine(cluster, add, start):
    machine = add("a", Card())

    def lines(who):
        return [f"flock -n card sh -c 'echo {who} >> order; sleep 0.3'"] * 40

    runs = [start("far", lines("far"), "--scheduler", cluster.address)]
    until(Path("order").exists)
    runs.append(start("near", lines("near"), env=machine.env))
    until(lambda: "".join(Path("order").read_text().split()).count("nearfar") >= 3)
    for run in runs:
        run.terminate()
        outcomes = {job["outcome"] for job in json.loads(run.communicate(timeout=PATIENCE)[0])}
        assert "failed" not in outcomes  # As a job would that shared the card.


def test_a_lost_card_gets_no_more_jobs(cluster, add, start):
    machine = add("a", Card(), Card())
    lines = [f"bash -c '{held.line('x')}'  #ga gpus=2", "true", "true"]
    run = start("jobs", lines, "--scheduler", cluster.address)
    held.started("x")
    machine.change(Card(lost=True), Card())
    held.release("x")
    assert report(run)[1:] == [[cluster.device("a", "cuda:1")]] * 2
