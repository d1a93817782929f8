"""A trio daemon that sharpens a stream of frames on a GPU, and loses none when told to stop.

    python examples/stream_daemon.py OUTPUT [--device D]

It appends raw 8-bit frames to OUTPUT until SIGTERM or Ctrl-C. Every frame that it has taken from
its source by then is still processed and written.
"""

import argparse
import itertools
import signal
import sys

import numpy as np
import trio

import gpuactors as ga

HEIGHT, WIDTH = 48, 64
IN_FLIGHT = 8  # When the device or the disk falls this far behind, the source waits.

SOURCE = """
__global__ void sharpen(const unsigned char* in, unsigned char* out) {
  int x = threadIdx.x, width = blockDim.x, row = blockIdx.x * width;
  int left = in[row + max(x - 1, 0)], right = in[row + min(x + 1, width - 1)];
  out[row + x] = min(max(3 * in[row + x] - left - right, 0), 255);
}
"""


async def camera(number):
    await trio.sleep(0.002)
    return np.random.default_rng(number).integers(256, size=(HEIGHT, WIDTH), dtype="uint8")


async def capture(gpu, sharpen, results, stop):
    async with results:  # Closing the channel tells the writer that there are no more.
        for number in itertools.count():
            if stop.is_set():
                print(f"captured {number} frames", flush=True)
                return
            frame = gpu.upload(await camera(number))
            sharp = gpu.empty(frame.shape, frame.dtype)
            sharpen.launch(frame, sharp, grid=HEIGHT, block=WIDTH)
            await results.send(sharp.download())  # A Call: the device works while we go on.


async def write(results, path):
    async with results, await trio.open_file(path, "ab") as output:
        async for download in results:
            await output.write((await download).tobytes())


async def serve(path, device):
    gpu = ga.open(device)
    gpu.on_fault(lambda error: sys.exit(1))  # Only a new process recovers: let it be restarted.
    sharpen = gpu.compile(SOURCE).kernel("sharpen")
    send, receive = trio.open_memory_channel(IN_FLIGHT)
    stop = trio.Event()
    # A frame takes several sends, and ga.drain_on_signals() could refuse the later ones. So the
    # daemon takes the signal itself, and stops between frames.
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(capture, gpu, sharpen, send, stop)
            nursery.start_soon(write, receive, path)
            print(f"serving on {gpu.handle.device_id}", flush=True)
            number = await anext(signals)
            stop.set()
    return 128 + number


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    sys.exit(trio.run(serve, options.output, options.device))
