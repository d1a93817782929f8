"""Build the package as a release would, and use it as a stranger would.

    python tests/package/check_wheel.py

It needs `build` and `mypy` here, and a package index. The install from git takes the last commit.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path, PurePosixPath

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
EXAMPLE = "graph_distances.py"
EXTENSIONS = ["_cuda", "_host", "_native"]
LANDMARKS = [
    "gpuactors/__init__.py",
    "gpuactors/__main__.py",
    "gpuactors/py.typed",
    *(f"gpuactors/{name}.pyi" for name in EXTENSIONS),
    "gpuactors/services/cuda/include/cstdint",
    "gpuactors/services/cuda/loop.cu",
    "gpuactors/services/compiler/include/ga_tile.h",
    "gpuactors/services/host/include/cuda/atomic",
]


def require(condition, complaint):
    if not condition:
        sys.exit(f"FAILED: {complaint}")


def run(*command, cwd):
    """Its output. Nothing of the checkout or of this environment is on its paths."""
    print("$", *command, flush=True)
    inherited = ("PYTHONPATH", "MYPYPATH", "PYTEST_ADDOPTS", "GPUACTORS_DEVICE", "VIRTUAL_ENV")
    env = {name: value for name, value in os.environ.items() if name not in inherited}
    env["GPUACTORS_CACHE_DIR"] = str(cwd / "cache")  # So that the installed headers are read.
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    require(done.returncode == 0, f"status {done.returncode}\n{done.stdout}\n{done.stderr}")
    return done.stdout


def sources():
    """The files of the two source folders that git does not ignore."""
    listing = ["git", "ls-files", "-co", "--exclude-standard", "actors", "services"]
    return {name for name in run(*listing, cwd=ROOT).splitlines() if (ROOT / name).is_file()}


def installed_name(source):
    path = PurePosixPath(source)
    if "native" in path.parts or path.is_relative_to("services/_build"):
        return None
    return f"gpuactors/{source.removeprefix('services/_facade/')}"


def check_sdist(sdist, expected):
    with tarfile.open(sdist) as archive:
        members = {member.name.partition("/")[2]: member for member in archive}
    links = [name for name, member in members.items() if member.issym() or member.islnk()]
    require(not links, f"the sdist has links: {links}")
    strays = [name for name in members if name.startswith("tests/_typing") or "__pycache__" in name]
    require(not strays, f"the sdist should not have {strays}")
    require(expected <= members.keys(), f"the sdist lacks {sorted(expected - members.keys())}")


def check_wheel(wheel, expected):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    names = {name for name in names if not name.partition("/")[0].endswith(".dist-info")}
    tops = {name.partition("/")[0] for name in names}
    require(tops == {"gpuactors"}, f"the wheel installs {sorted(tops)}")
    binaries = {name for name in names if name.endswith(".so")}
    modules = sorted(name.removeprefix("gpuactors/").partition(".")[0] for name in binaries)
    require(modules == EXTENSIONS, f"the wheel's extensions are {sorted(binaries)}")
    wanted = {*filter(None, map(installed_name, expected)), *LANDMARKS}
    require(wanted <= names, f"the wheel lacks {sorted(wanted - names)}")
    strays = names - wanted - binaries
    require(not strays, f"the wheel should not have {sorted(strays)}")


def make_application(folder):
    """A program whose own packages are named as this project's source folders are."""
    for package, modules in {"services": ["gpu", "host", "pool"], "actors": ["_task"]}.items():
        (folder / package).mkdir(parents=True)
        (folder / package / "__init__.py").write_text('OWNER = "the application"\n')
        for module in modules:
            (folder / package / f"{module}.py").write_text('raise SystemExit("shadowed")\n')
    shutil.copy(ROOT / "examples" / EXAMPLE, folder)
    shutil.copy(ROOT / "examples" / "edge_list.py", folder)
    shutil.copy(HERE / "downstream_types.py", folder)
    shutil.copy(HERE / "downstream_fixture.py", folder / "test_application.py")
    return folder


def install(folder, requirement):
    """The bin folder of a new environment that has only this and what it depends on."""
    venv.create(folder, with_pip=True, symlinks=True)
    run(folder / "bin/python", "-m", "pip", "install", requirement, cwd=folder)
    return folder / "bin"


def run_example(scripts, application):
    # With no graph, it checks its own answer.
    shutil.rmtree(application / "cache", ignore_errors=True)
    print(run(scripts / "python", EXAMPLE, "--device", "host:0", cwd=application))


def use_queue(scripts, application):
    def gpuactors(*words):
        variable = f"GPUACTORS_QUEUE={scripts.parent / 'queue'}"
        return run("env", variable, scripts / "gpuactors", *words, cwd=application)

    gpuactors("queue", "--device", "host:0")
    try:
        gpuactors("wait", job := gpuactors("add", "--", "echo", "queued").strip())
        require(gpuactors("logs", job) == "queued\n", "the queue's job left no output")
        require("1 succeeded" in gpuactors("status"), "the queue does not show its job")
    finally:
        os.kill(int(gpuactors("queue").rpartition("process:")[2]), signal.SIGTERM)


def use(scripts, application):
    python = scripts / "python"
    run_example(scripts, application)
    use_queue(scripts, application)
    for command in [scripts / "gpuactors"], [python, "-m", "gpuactors"]:
        devices = json.loads(run(*command, "devices", "--json", cwd=application))
        require("host:0" in [device["id"] for device in devices], f"devices gave {devices}")
    if len(devices) > 1:  # A GPU with no NVRTC is rightly a failure.
        run(python, "-m", "pip", "install", "gpuactors[cu13]", cwd=application)
    print(report := run(scripts / "gpuactors", "doctor", cwd=application))
    require("checked a kernel" in report, "the doctor ran no kernel")
    run(python, "-m", "pip", "install", "pytest", cwd=application)
    print(run(python, "-m", "pytest", "-q", "-W", "error", "test_application.py", cwd=application))
    mypy = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "--python-executable"]
    print(run(*mypy, python, "downstream_types.py", cwd=application))


def main():
    with tempfile.TemporaryDirectory(prefix="gpuactors-package-") as temporary:
        work = Path(temporary)
        expected = sources()
        # Asked for neither, `build` makes the sdist and then the wheel from that.
        run(sys.executable, "-m", "build", "--outdir", work / "dist", ROOT, cwd=work)
        (sdist,), (wheel,) = work.glob("dist/*.tar.gz"), work.glob("dist/*.whl")
        check_sdist(sdist, expected)
        check_wheel(wheel, expected)
        application = make_application(work / "application")
        use(install(work / "from-wheel", wheel), application)
        commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
        scripts = install(work / "from-git", f"git+{ROOT.as_uri()}@{commit}")
        run_example(scripts, application)
        use_queue(scripts, application)
        print(f"{sdist.name} and {wheel.name} are sound.")


if __name__ == "__main__":
    main()
