"""Sweep a PyTorch model's learning rate, then train with the best one on two devices.

Every trial has a new process, so its seed, its memory and its crash are its own.

    python examples/torch_sweep.py                  # every GPU
    python examples/torch_sweep.py host:0 host:1    # no GPU needed
"""

import math
import os
import sys

import torch
import torch.distributed as dist
from torch.nn.functional import mse_loss

import gpuactors as ga

RATES = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 30.0]
SAMPLES, FEATURES, STEPS = 512, 8, 40


def train(gpu: ga.Gpu, rate: float) -> float:
    """The loss after training. With ranks, each takes a share of the samples."""
    where = "cpu" if gpu.device_id.backend == "host" else "cuda"  # "cuda" is this job's own GPU.
    torch.manual_seed(0)
    x = torch.randn(SAMPLES, FEATURES).to(where)
    y = x.sum(1, keepdim=True).sin()
    layers = torch.nn.Linear(FEATURES, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
    model = torch.nn.Sequential(*layers).to(where)

    trained, share = model, slice(None)
    if "RANK" in os.environ:
        dist.init_process_group("gloo" if where == "cpu" else "nccl")
        trained = torch.nn.parallel.DistributedDataParallel(model)
        share = slice(dist.get_rank(), None, dist.get_world_size())
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = mse_loss(trained(x[share]), y[share])
        if not math.isfinite(loss.item()):
            raise FloatingPointError(f"the loss is {loss.item()} at step {step}")
        loss.backward()
        optimizer.step()
    if dist.is_initialized():
        # The wrapper goes first. If it outlived the group, PyTorch would join the group's threads
        # with the GIL held, and hang whenever one of them still needs it.
        del trained
        dist.destroy_process_group()
    return mse_loss(model(x), y).item()


def main(devices: list[str]) -> None:
    # An optimiser imports torch._dynamo, which takes as long again as torch does.
    with ga.Pool(devices or "all", isolation="job", preload=["torch", "torch._dynamo"]) as pool:
        trials = pool.options(run_limit=120)
        losses = {}
        for rate, outcome in zip(
            RATES, trials.map(train, RATES, return_failures=True), strict=True
        ):
            if isinstance(outcome, ga.JobFailure):
                print(f"rate {rate}: {outcome.error}, on {outcome.device}")
            else:
                print(f"rate {rate}: loss {outcome:.5f}")
                losses[rate] = outcome
        best = min(losses, key=losses.__getitem__)
        by_rank = trials.options(gpus=min(len(pool.devices), 2)).spawn(train, best).result()
        print(f"best rate {best}, by rank:", *(f"{loss:.5f}" for loss in by_rank))


if __name__ == "__main__":
    main(sys.argv[1:])
