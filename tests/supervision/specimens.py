"""Services and values for the tests. Every child imports this, so it imports little."""

import contextlib
import ctypes
import os
import signal
import threading
import time

import attrs

import gpuactors as ga


class Diary(ga.DeviceService):
    def __init__(self, device_id, *entries):
        self.device_id = device_id
        self.entries = list(entries)
        self.depth = 0

    def write(self, entry, times=1):
        self.entries += [entry] * times
        return len(self.entries)

    def read(self):
        return self.entries

    def refuse(self):
        raise KeyError("no")

    def utilities(self):
        return {"device": str(self.device_id)}

    @contextlib.contextmanager
    def around_call(self):
        self.depth += 1
        yield
        self.depth -= 1

    @ga.batched(max_size=4, max_wait=3600)
    def halve(self, items):
        return [ValueError(n) if n % 2 else (n // 2, len(items)) for n in items]


class Closer:
    def __init__(self, device_id, path):
        self.path = path

    def close(self):
        with self.path.open("a") as file:
            file.write("closed")


class Worker:
    def __init__(self, device_id, broken=None):
        if broken is not None and broken.exists():
            raise LookupError("no weights")
        self.calls = 0

    def pid(self):
        return os.getpid()

    def count(self):
        self.calls += 1
        return self.calls

    def crash(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def hang(self):
        ctypes.PyDLL(None).sleep(3600)  # With the GIL held.

    def note(self, path, text):
        with path.open("a") as file:
            print(text, file=file)


class Mine:
    def __reduce__(self):
        return os._exit, (7,)


class Echo:
    def __init__(self, device_id):
        pass

    def echo(self, value):
        return value

    def throw(self, make):
        raise make()

    def utilities(self):
        return threading.Lock()


class Picky(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


class Tied(Exception):
    def __init__(self):
        super().__init__("tied")
        self.lock = threading.Lock()


@attrs.frozen
class Slotted(Exception):
    code: int


class OnGpu:
    def __dlpack_device__(self):
        return 2, 0


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def open_files(service):
    links = []
    with os.scandir("/proc/self/fd") as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):  # Another thread has closed it since.
                links += [os.readlink(entry)] if int(entry.name) > 2 else []
    return links


class Versioned:
    """Files in its folder tell of its build and its close, and one holds up the build."""

    def __init__(self, device_id, name, folder):
        self.name, self.folder = name, folder
        with (folder / f"building {name}").open("a") as file:
            file.write(str(os.getpid()))
        while (folder / f"hold {name}").exists():
            time.sleep(0.001)
        if name == "broken":
            raise LookupError("no weights")
        if name == "crash":
            os._exit(3)

    def utilities(self):
        return self.name

    def version(self):
        return self.name

    @ga.batched(max_size=4, max_wait=0)
    def each(self, items):
        return [self.name] * len(items)

    def repeat(self, count):
        yield from [self.name] * count

    def close(self):
        (self.folder / f"closed {self.name}").touch()
