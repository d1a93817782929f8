"""Starting an example's HTTP server on loopback."""

import contextlib
import re
import subprocess
import sys
import time

from support import ROOT


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log
        # Loading models has no fixed time, so only the test's own time-out bounds this.
        while not (url := self.find_url()):
            time.sleep(0.1)
        self.url = url

    def find_url(self):
        assert self.process.poll() is None, self.log.read_text()
        found = re.search(r"running on (http://127\.0\.0\.1:\d+)", self.log.read_text())
        return found and found[1]


@contextlib.contextmanager
def serving(name, folder, *options, kind=Server):
    command, log = [sys.executable, ROOT / "examples" / name, "--port", "0"], folder / "log"
    with (
        log.open("w") as file,
        subprocess.Popen([*command, *options], stdout=file, stderr=file) as process,
    ):
        try:
            yield kind(process, log)
        finally:
            process.kill()
