"""A small model's latency beside large matrix products, and what that costs the products."""

import contextlib
import itertools
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import table
import torch
from table import OURS

import gpuactors as ga

RESERVED, PRODUCTS_PER_CALL = 16, 4
VOCABULARY, WIDTH, LAYERS = 1000, 256, 6
LENGTHS = 16, 32, 64
PAUSE, LONG_PAUSE = 0.002, 0.03  # Between an answer and the next request.


class Small:
    """A transformer with random weights, the same each time: tokens in, a vector out."""

    def __init__(self, where, dtype, wrap=lambda model: model):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
        layers = torch.nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)
        model = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, WIDTH), layers)
        self.where, self.forward = where, wrap(model.eval().to(where, dtype))

    @torch.inference_mode()
    def __call__(self, tokens):
        return self.forward(torch.from_numpy(tokens).to(self.where)).float().mean(1).cpu().numpy()


class Large:
    def __init__(self, where, dtype, side):
        self.a, self.b = torch.randn(2, side, side, device=where, dtype=dtype)
        self.corner = (self.a[-8:].float() @ self.b[:, -8:].float()).cpu()

    def __call__(self):
        for _ in range(PRODUCTS_PER_CALL):
            product = self.a @ self.b
        if product.is_cuda:
            # Not inside the copy below, where waiting may hold up other threads' calls of CUDA.
            torch.cuda.current_stream().synchronize()
        torch.testing.assert_close(product[-8:, -8:].float().cpu(), self.corner, atol=1, rtol=0.02)


class Served(ga.GpuService):
    def __init__(self, device_id, make):
        self.model = make()

    def call(self, *arguments):
        return self.model(*arguments)


def by_service(stack, device, make, runner):
    handle = ga.DeviceHandle(Served, device, args=(make,), runner=runner, name=runner)
    stack.enter_context(handle)
    return lambda *arguments: handle.submit_blocking(Served.call, *arguments)


def by_executor(stack, where, make, priority):
    executor = stack.enter_context(ThreadPoolExecutor(1))
    if where != "cpu":
        executor.submit(torch.cuda.set_stream, torch.cuda.Stream(where, priority)).result()
    model = executor.submit(make).result()
    return lambda *arguments: executor.submit(model, *arguments).result()


def seconds_of(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def side_by_side(small, large, requests, seconds, pause=PAUSE):
    """Milliseconds for the median answer, and for a product meanwhile."""
    stop, answers = threading.Event(), []

    def multiply():
        times = [seconds_of(large)[1]]
        while not stop.is_set():
            times.append(seconds_of(large)[1])
        return statistics.median(times) / PRODUCTS_PER_CALL

    with ThreadPoolExecutor(1) as background:
        product = background.submit(multiply)
        try:
            end = time.perf_counter() + seconds
            for tokens, wanted in itertools.cycle(requests):
                if answers and time.perf_counter() > end:
                    break
                time.sleep(pause)
                answer, took = seconds_of(small, tokens)
                np.testing.assert_allclose(answer, wanted, atol=0.02)
                answers.append(took)
        finally:
            stop.set()
        return statistics.median(answers) * 1000, product.result() * 1000


def beside_products(bench):
    where, dtype = (bench.device, torch.half) if bench.on_gpu else ("cpu", torch.float)
    side = 8192 if bench.on_gpu and not bench.quick else 64
    reference, rng = Small(where, dtype), np.random.default_rng(0)
    texts = [rng.integers(VOCABULARY, size=(1, length)) for length in LENGTHS]
    requests = [(tokens, reference(tokens)) for tokens in texts]

    def large():
        return Large(where, dtype, side)

    with ga.open(bench.device, reserve=RESERVED), contextlib.ExitStack() as stack:
        contenders = {
            OURS: (
                by_service(
                    stack, bench.device, lambda: Small(where, dtype, ga.graphed), "reserved"
                ),
                by_service(stack, bench.device, large, "shared"),
            ),
            table.EXECUTORS: (
                by_executor(stack, where, lambda: Small(where, dtype), -1),
                by_executor(stack, where, large, 0),
            ),
        }
        for small, _ in contenders.values():
            for tokens in texts * 4:
                small(tokens)
        found = {name: [] for name in contenders}
        for _ in range(1 + bench.scaled(3)):  # The first warms up.
            for name, pair in contenders.items():
                found[name].append(side_by_side(*pair, requests, bench.scaled(0.25)))
        for name, pair in contenders.items():
            latency, _ = side_by_side(*pair, requests, bench.scaled(0.5), LONG_PAUSE)
            bench.add(f"{table.BESIDE_PRODUCTS}, asked every 30 ms", name, latency, "ms")
        alone = [seconds_of(contenders[table.EXECUTORS][1])[1] for _ in range(bench.scaled(7))]
    for name, rounds in found.items():
        latency, product = np.median(rounds[1:], axis=0)
        bench.add(table.BESIDE_PRODUCTS, name, latency, "ms")
        bench.add(table.PRODUCTS, name, product, "ms")
    bench.add(table.PRODUCTS, table.ALONE, np.median(alone) / PRODUCTS_PER_CALL * 1000, "ms")
