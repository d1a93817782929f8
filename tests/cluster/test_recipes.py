"""The manual's shell recipes, with loopback for the machines and a stand-in for Slurm."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support import PATIENCE, ROOT

# As the recipes' commands, but with no dashboard on the network, and with no need of a GPU.
PROGRAMS = {
    "dask": '"$PYTHON" -m dask "$@" --dashboard-address 127.0.0.1:0',
    "gpuactors": '"$PYTHON" -m gpuactors "$@" --device host:0,host:1 --json > report.json',
    "python": '"$PYTHON" "$@"',
    "srun": 'sh -c \'"$@" & "$@"\' sh "$@"',
}
TRAIN = """
import hydra
@hydra.main(version_base=None, config_path=".", config_name="config")
def main(config):
    folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
    open(f"{folder}/result", "w").write(f"{config.lr} {config.model}")
main()
"""


def recipe(page, heading):
    text = (ROOT / "docs" / page).read_text().partition(f"## {heading}\n")[2]
    return re.search(r"^```sh\n(.*?)^```", text, re.M | re.S)[1]


def run(script):
    """The report of its run. What it leaves in the background is killed."""
    Path("bin").mkdir()
    for name, text in PROGRAMS.items():
        Path("bin", name).write_text(f"#!/bin/sh\nexec {text}\n")
        Path("bin", name).chmod(0o755)
    Path("jobs.txt").write_text("echo one\necho two\n")
    env = {**os.environ, "PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}"}
    env |= {"PYTHON": sys.executable, "HOME": os.getcwd()}
    env |= {"SLURMD_NODENAME": "127.0.0.1", "SLURM_JOB_ID": "7"}
    with subprocess.Popen(["bash", "-ec", script], env=env, start_new_session=True) as shell:
        try:
            assert shell.wait(2 * PATIENCE) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    return json.loads(Path("report.json").read_text())


def two_servers(scheme):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    text = recipe("reference/clusters.md", "Two servers").replace("tcp://", f"{scheme}://")
    text = text.replace("--host node1", f"--host node1 --port {port}").replace("8786", str(port))
    # A person takes longer to type the last command than a scheduler takes to start.
    wait = f"until (: < /dev/tcp/node1/{port}) 2> /dev/null; do sleep 0.1; done\ngpuactors run"
    return text.replace("gpuactors run", wait).replace("node1", "127.0.0.1")


@pytest.mark.parametrize("name", ["Two servers", "Slurm", "TLS"])
def test_a_clusters_recipe_runs_the_jobs(name):
    pytest.importorskip("distributed")
    if name == "TLS" and not shutil.which("openssl"):
        pytest.skip("needs openssl")
    script = "" if name == "Two servers" else recipe("reference/clusters.md", name)
    jobs = run(script if name == "Slurm" else script + two_servers("tls" if script else "tcp"))
    assert [Path(job["log"]).read_text() for job in jobs] == ["one\n", "two\n"]
    assert all(job["devices"][0].startswith(socket.gethostname()) for job in jobs)


def test_a_hydra_sweep_gives_each_job_its_own_folder():
    pytest.importorskip("hydra")
    Path("train.py").write_text(TRAIN)
    Path("config.yaml").write_text("lr: 1\nmodel: none\n")
    run(recipe("run-jobs.md", "Optuna and Hydra"))
    results = [Path(f"runs/{n}/result").read_text() for n in range(1, 5)]
    assert results == ["0.1 small", "0.1 large", "0.01 small", "0.01 large"]
