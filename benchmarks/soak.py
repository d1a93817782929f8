"""Send messages from 16 threads and two event loops, amid random cancels, closes and interrupts.

They go to shared and own runners and to the lock kinds, at several priorities, among generators
and exclusives. Fails if any message is lost, repeated or out of order within its priority,
or if memory, threads or descriptors grow after the first million.

    python benchmarks/soak.py --messages 10000000 --seed 1 --device host:0
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import os
import random
import signal
import sys
import threading
import time
import traceback

import trio

import gpuactors as ga

THREADS = 16
TASKS_PER_LOOP = 4
MILLION = 1_000_000
LANES = {"soak:0": "channel", "soak:1": "mutex", "soak:2": "reentrant"}
# Closed services come and go with their threads, and the allocator keeps some memory in hand.
SLACK = {"MiB": 32, "threads": 12, "descriptors": 2}
NAMES = "a", "b", "own"
PRIORITIES = 0, 0, 0, 1, -1

stamps = collections.Counter()  # By service, for `exclusive` to see that none moves.

SOURCE = """
__global__ void step(long long* state, long long n, long long* scratch) {
  if (state[0] != n) state[1] += 1;
  state[0] = n + 1;
  scratch[0] = n;
}
"""


class Receipt:
    """One Python message: how often it ran, and how often it should have."""

    __slots__ = ("allowed", "number", "priority", "runs", "sender")

    def __init__(self, sender):
        self.sender, self.number = sender, sender.sent
        self.priority = sender.random.choice(PRIORITIES)
        self.runs, self.allowed = 0, (0, 1)  # Until its send returns or is refused, either.


class Clerk(ga.DeviceService):
    def __init__(self, device_id, problems, name):
        self.key = device_id, name
        self.problems, self.closed = problems, False

    def stamp(self, receipt):
        receipt.runs += 1
        stamps[self.key] += 1
        if self.closed or receipt.runs not in receipt.allowed:
            self.problems.append(f"message {receipt.number} ran when it should not have")
        if receipt.number <= receipt.sender.last_run[receipt.priority]:
            self.problems.append(f"message {receipt.number} ran out of order")
        receipt.sender.last_run[receipt.priority] = receipt.number

    def count(self, events):
        events.append("began")
        try:
            yield from itertools.count()
        finally:
            events.append("ended late" if self.closed else "ended")

    def close(self):
        if self.closed:
            self.problems.append("a service was closed twice")
        self.closed = True


class Sender:
    """A thread or a task. It works in rounds, and checks each before the next."""

    def __init__(self, soak, name):
        self.soak, self.random = soak, random.Random(f"{soak.seed} {name}")
        self.sent = self.launched = 0
        self.last_run = dict.fromkeys(PRIORITIES, -1)
        self.events = collections.Counter()
        self.interruptible = False
        self.state = soak.gpu.zeros(2, "int64")
        soak.senders.append(self)

    def any_clerk(self):
        device = self.random.choice([*LANES, self.soak.gpu.handle.device_id])
        options = {"kind": LANES[device], "max_pending": 64} if device in LANES else {}
        name = self.random.choice(NAMES)
        if name == "own" and LANES.get(device, "channel") == "channel":
            options["runner"] = "own"
        return ga.DeviceHandle(Clerk, device, args=(self.soak.problems, name), name=name, **options)

    def receipts(self, kept, most):
        for _ in range(self.random.randint(1, most)):
            self.sent += 1
            kept.append(Receipt(self))
            yield kept[-1]

    def attempt(self, fn, *args, **kwargs):
        """Make a call that Ctrl-C may cut short, and say whether it returned."""
        try:
            try:
                self.interruptible = True
                fn(*args, **kwargs)
            finally:
                self.interruptible = False
        except KeyboardInterrupt:
            self.events["interrupts"] += 1
            return False
        return True

    def send(self, clerk, receipt):
        dice, clerk = self.random.random(), clerk.options(priority=receipt.priority)
        if dice < 0.7:
            clerk.submit(Clerk.stamp, receipt)
        elif dice < 0.73:
            clerk.submit_blocking(Clerk.stamp, receipt)
        else:
            call = clerk.spawn(Clerk.stamp, receipt)
            if dice < 0.85 and call.cancel():
                self.events["cancels"] += 1
                receipt.allowed = (0,)
                return
        receipt.allowed = (1,)

    def check(self, clerk, receipts):
        try:
            clerk.flush_queue()
        except ga.ClosedError:
            clerk.close()
        for receipt in receipts:
            if receipt.runs not in receipt.allowed:
                self.soak.problems.append(f"message {receipt.number} ran {receipt.runs} times")
            receipt.allowed = ()

    def call_round(self):
        clerk, receipts = self.any_clerk(), []
        for receipt in self.receipts(receipts, 200):
            try:
                self.attempt(self.send, clerk, receipt)
            except ga.ClosedError:
                self.events["refusals"] += 1
                receipt.allowed = (0,)
                break
        if (dice := self.random.random()) < 0.05:
            self.events["closes"] += 1
            if dice < 0.01 and str(clerk.device_id) in LANES:
                ga.shutdown(clerk.device_id)
            else:
                self.attempt(clerk.close)
        self.check(clerk, receipts)

    def exclusive_round(self):
        clerk = self.any_clerk()

        def counts():
            return [stamps[clerk.device_id, name] for name in NAMES]

        def alone():
            before = counts()
            time.sleep(0)
            if counts() != before:
                self.soak.problems.append(f"a call ran beside an exclusive on {clerk.device_id}")

        self.events["exclusives"] += 1
        with contextlib.suppress(ga.ClosedError):
            self.attempt(clerk.exclusive, alone)

    def generator_round(self):
        clerk = self.any_clerk().options(priority=self.random.choice(PRIORITIES))
        events, seen = [], []
        with contextlib.suppress(ga.ClosedError), clerk.iterate(Clerk.count, events) as items:
            for item in itertools.islice(items, self.random.randint(0, 40)):
                seen.append(item)
        self.sent += len(seen)
        self.events["items"] += len(seen)
        self.check(clerk, [])
        if seen != list(range(len(seen))) or events not in ([], ["began", "ended"]):
            self.soak.problems.append(f"a generator gave {seen}, and {events}")

    def launch(self):
        """Send a round of launches, and return how many the device may have counted."""
        scratch = self.soak.gpu.empty(1 << self.random.randint(0, 12), "int64")
        launch = self.soak.step.launch
        for n in range(self.launched, self.launched + self.random.randint(1, 200)):
            self.sent += 1
            self.events["launches"] += 1
            if not self.attempt(launch, self.state, n, scratch, grid=1, block=1):
                return n, n + 1
        return (n + 1,)

    def check_launches(self, allowed, state):
        self.launched, misplaced = map(int, state)
        if misplaced or self.launched not in allowed:
            self.soak.problems.append(f"launches: {allowed} sent, and the device has {state}")

    def work(self):
        while not self.soak.over():
            if (dice := self.random.random()) < 0.3:
                self.check_launches(self.launch(), self.state.download().result())
            elif dice < 0.4:
                self.generator_round()
            elif dice < 0.43:
                self.exclusive_round()
            else:
                self.call_round()

    async def work_async(self, within):
        while not self.soak.over():
            if self.random.random() < 0.3:
                self.check_launches(self.launch(), await self.state.download())
                continue
            clerk, receipts = self.any_clerk(), []
            for receipt in self.receipts(receipts, 20):
                try:
                    with contextlib.suppress(TimeoutError):
                        async with within(self.random.choice([0, 1e-4, 600, 600])):
                            await clerk.options(priority=receipt.priority).run(Clerk.stamp, receipt)
                            receipt.allowed = (1,)
                    self.events["cancels"] += receipt.allowed != (1,)
                except ga.ClosedError:
                    receipt.allowed = (0,)
                    break
            self.check(clerk, receipts)


class Soak:
    def __init__(self, messages, seed, device):
        self.messages, self.seed = messages, seed
        self.gpu = ga.open(device)
        self.step = self.gpu.compile(SOURCE).kernel("step")
        self.senders, self.problems, self.samples = [], [], []
        self.started = time.monotonic()

    def sent(self):
        return sum(sender.sent for sender in self.senders)

    def over(self):
        return self.problems or self.sent() >= self.messages

    async def on_trio(self):
        @contextlib.asynccontextmanager
        async def within(seconds):
            with trio.move_on_after(seconds):
                yield

        async with trio.open_nursery() as nursery:
            for n in range(TASKS_PER_LOOP):
                nursery.start_soon(Sender(self, f"trio {n}").work_async, within)

    async def on_asyncio(self):
        senders = [Sender(self, f"asyncio {n}") for n in range(TASKS_PER_LOOP)]
        await asyncio.gather(*(sender.work_async(asyncio.timeout) for sender in senders))

    def sample(self):
        with open("/proc/self/statm") as statm:
            resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        threads, descriptors = (len(os.listdir(f"/proc/self/{d}")) for d in ("task", "fd"))
        self.samples.append({"MiB": resident >> 20, "threads": threads, "descriptors": descriptors})
        figures = ", ".join(f"{value} {name}" for name, value in self.samples[-1].items())
        seconds = time.monotonic() - self.started
        print(f"{len(self.samples):3} million, {seconds:4.0f} s: {figures}", flush=True)

    def watch(self):
        dice = random.Random(self.seed)
        while not self.over():
            time.sleep(dice.uniform(0, 0.01))
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            if self.sent() >= (len(self.samples) + 1) * MILLION:
                self.sample()

    def run(self):
        def guarded(job):
            try:
                job()
            except BaseException:
                self.problems.append(traceback.format_exc())

        def ctrl_c(*_):  # By another signal, so that the real one still stops the soak.
            if main.interruptible:
                main.interruptible = False
                raise KeyboardInterrupt

        main = Sender(self, "main")
        signal.signal(signal.SIGUSR1, ctrl_c)
        # Python drops an interrupt that lands in a finaliser.
        sys.unraisablehook = lambda info: (
            info.exc_type is KeyboardInterrupt or self.problems.append(repr(info.exc_value))
        )
        jobs = [Sender(self, n).work for n in range(THREADS - 1)]
        jobs += [lambda: trio.run(self.on_trio), lambda: asyncio.run(self.on_asyncio()), self.watch]
        threads = [threading.Thread(target=guarded, args=(job,), daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        guarded(main.work)
        for thread in threads:
            thread.join()
        ga.shutdown(timeout=60)
        for name, slack in SLACK.items():
            if any(sample[name] > self.samples[0][name] + slack for sample in self.samples):
                self.problems.append(f"{name} grew after the first million")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--messages", type=int, default=10 * MILLION)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    soak = Soak(**vars(parser.parse_args()))
    soak.run()
    events = sum((sender.events for sender in soak.senders), collections.Counter())
    print(
        f"{soak.sent()} messages:", ", ".join(f"{n} {name}" for name, n in sorted(events.items()))
    )
    if soak.problems:
        sys.exit("\n".join(soak.problems[:20]))
    print("nothing lost, repeated or reordered")


if __name__ == "__main__":
    main()
