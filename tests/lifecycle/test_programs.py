"""The long-running programs that come with the project, in short forms."""

import signal
import subprocess
import sys

import numpy as np

from support import PATIENCE, ROOT, until


def run_script(path, *args):
    command = [sys.executable, ROOT / path, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


def test_a_program_that_never_closes_anything_finishes_every_call(device):
    output = run_script("tests/lifecycle/never_closing.py", "--device", device, "--runs", 3)
    assert output == "3 of 3 runs were clean\n"


def test_a_short_soak_loses_and_repeats_nothing(device):
    output = run_script("benchmarks/soak.py", "--device", device, "--messages", 60000, "--seed", 1)
    assert output.endswith("nothing lost, repeated or reordered\n")
    assert all(event in output for event in ("cancels", "closes", "launches"))


def sharpened(number):
    frame = np.random.default_rng(number).integers(256, size=(48, 64), dtype="uint8").astype(int)
    padded = np.pad(frame, [(0, 0), (1, 1)], mode="edge")
    return np.clip(3 * frame - padded[:, :-2] - padded[:, 2:], 0, 255)


def test_the_stream_daemon_loses_no_frame_on_sigterm(device, tmp_path):
    frames = tmp_path / "frames"
    frames.touch()
    command = [sys.executable, ROOT / "examples/stream_daemon.py", frames, "--device", device]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            until(lambda: frames.stat().st_size > 20 * 48 * 64 or run.poll() is not None)
            run.terminate()
            output, errors = run.communicate(timeout=PATIENCE)
        finally:
            run.kill()
    assert (run.returncode, errors) == (128 + signal.SIGTERM, "")
    expected = [sharpened(number) for number in range(int(output.split()[-2]))]
    np.testing.assert_array_equal(np.fromfile(frames, "uint8").reshape(-1, 48, 64), expected)
