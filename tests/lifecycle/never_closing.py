"""A program that sends Python calls and launches, waits for none, and closes nothing.

    python tests/lifecycle/never_closing.py --device cuda:0 --runs 50 --jobs 8

With --runs it starts itself that many times, on each kind in turn. Every run must exit with
status 0 and an empty stderr, having finished all of its calls.
"""

import argparse
import atexit
import concurrent.futures
import subprocess
import sys
import threading

KINDS = ["channel", "mutex", "reentrant"]
THREADS, ROUNDS = 4, 100
SOURCE = "__global__ void bump(int* total, const int* by) { atomicAdd(total, by[0]); }"

calls, totals, closes, buffers = [], [], [], []


def verdict():
    assert len(calls) == 2 * THREADS * ROUNDS
    assert [call.exception(0) for call in calls] == [None] * len(calls)
    assert [total.result(0)[0] for total in totals] == [ROUNDS] * THREADS
    assert closes == [2 * THREADS * ROUNDS]
    print("all done")


def run_once(device, kind):
    atexit.register(verdict)  # Before the import, so that it runs after the library's drain.
    import gpuactors as ga

    class Counter(ga.DeviceService):
        n = 0

        def add(self):
            self.n += 1

        def close(self):
            closes.append(self.n)

    gpu = ga.open(device, kind=kind)
    bump = gpu.compile(SOURCE).kernel("bump")
    counter = ga.DeviceHandle(Counter, device)

    def send():
        buffers.append(total := gpu.zeros(1, "int32"))
        for _ in range(ROUNDS):
            one = gpu.empty(1, "int32")
            one.fill(1)
            calls.append(bump.launch(total, one, grid=1, block=1))
            calls.append(counter.spawn(Counter.add))
            counter.submit(Counter.add)
        totals.append(total.download())

    for _ in range(THREADS - 1):
        threading.Thread(target=send).start()
    send()


def run_many(device, runs, jobs):
    def is_clean(number):
        command = [sys.executable, __file__, "--device", device, "--kind", KINDS[number % 3]]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        if not (clean := (done.returncode, done.stdout, done.stderr) == (0, "all done\n", "")):
            print(done, file=sys.stderr)
        return clean

    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        clean = sum(pool.map(is_clean, range(runs)))
    print(f"{clean} of {runs} runs were clean")
    sys.exit(clean != runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="host:0")
    parser.add_argument("--kind", choices=KINDS, default="channel")
    parser.add_argument("--runs", type=int)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    if options.runs:
        run_many(options.device, options.runs, options.jobs)
    else:
        run_once(options.device, options.kind)
