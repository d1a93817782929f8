"""The example server, started for real on loopback."""

import asyncio
import collections
import concurrent.futures
import os
import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import example_servers
from support import PATIENCE, ROOT, until

httpx = pytest.importorskip("httpx")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")
sentence_transformers = pytest.importorskip("sentence_transformers")
pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Server(example_servers.Server):
    def workers(self, count):
        """The ids of all that have been started, once that many serve."""
        while (log := self.log.read_text()).count("startup complete") < count:
            assert self.process.poll() is None, log
            time.sleep(0.1)
        return [int(pid) for pid in re.findall(r"Started server process \[(\d+)", log)]

    def child(self):
        return self.health().json().get("model_process")

    def health(self):
        return httpx.get(f"{self.url}/health", trust_env=False, timeout=PATIENCE)

    def embed(self, texts):
        async def ask():
            options = {"base_url": self.url, "trust_env": False, "timeout": PATIENCE}
            async with httpx.AsyncClient(**options) as client:
                posts = [client.post("/embed", json={"text": text}) for text in texts]
                return await asyncio.gather(*posts)

        return asyncio.run(ask())


def serving(folder, *options):
    return example_servers.serving("embedding_server.py", folder, *options, kind=Server)


@pytest.fixture(scope="module")
def model():
    """Loaded first, so that no server has to download it."""
    return sentence_transformers.SentenceTransformer(MODEL, device="cpu")


def test_four_workers_share_a_model_that_is_replaced_and_outlive_kills(model, tmp_path):
    texts = [f"request {n} is about " + "graphics cards, " * (n % 7) ** 2 for n in range(64)]
    unscaled = sentence_transformers.SentenceTransformer(modules=list(model)[:2], device="cpu")
    unscaled.save(str(tmp_path / "v2"))
    expected = {"v1": model.encode("a card"), "v2": unscaled.encode("a card")}

    def versions():
        for answer in server.embed(["a card"] * 8):
            assert answer.status_code == 200, answer.text
            vector = answer.json()["vector"]
            (name,) = (n for n, one in expected.items() if np.allclose(vector, one, atol=1e-4))
            yield name

    def keep_asking():
        seen = collections.Counter()
        while not is_replaced.is_set():
            seen.update(versions())
        return seen

    with serving(tmp_path, "--workers", "4", "--timeout", "300") as server:
        workers, is_replaced = server.workers(4), threading.Event()
        vectors = [answer.json()["vector"] for answer in server.embed(texts)]
        np.testing.assert_allclose(vectors, [model.encode(text) for text in texts], atol=1e-4)
        assert server.embed([5])[0].status_code == 422
        assert (
            len(example_servers.service_processes(tmp_path)) == 3
        )  # With a broker and a template.

        with concurrent.futures.ThreadPoolExecutor() as threads:
            asking = threads.submit(keep_asking)
            script, env = (
                ROOT / "examples/embedding_server.py",
                example_servers.environment(tmp_path),
            )
            command = [sys.executable, script, "--replace-with", tmp_path / "v2"]
            try:
                subprocess.run(command, env=env, check=True, timeout=300)
            finally:
                is_replaced.set()
        assert asking.result()["v1"]
        assert set(versions()) == {"v2"}

        child = until(server.child)
        os.kill(workers[0], signal.SIGKILL)
        server.workers(5)
        assert (set(versions()), server.child()) == ({"v2"}, child)

        os.kill(child, signal.SIGKILL)
        until(lambda: server.child() not in (child, None))
        assert set(versions()) == {"v2"}

        server.process.terminate()
        assert server.process.wait(PATIENCE) in (0, -signal.SIGTERM)
        assert not example_servers.service_processes(tmp_path)
        assert server.log.read_text().count("Application shutdown complete") == 4
        assert "Traceback" not in server.log.read_text()


def test_a_stalled_model_gives_504_and_503(model, tmp_path):
    with serving(tmp_path, "--timeout", "2", "--max-pending", "4") as server:
        os.kill(child := server.child(), signal.SIGSTOP)
        try:
            answers = server.embed(["x" * 10_000] * 200)
        finally:
            os.kill(child, signal.SIGCONT)
        assert {answer.status_code for answer in answers} == {503, 504}
        until(lambda: not server.health().json()["pending"])  # The expired ones hold their room.
        np.testing.assert_allclose(
            server.embed(["back"])[0].json()["vector"], model.encode("back"), atol=1e-4
        )
