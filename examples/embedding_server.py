"""An HTTP embedding server that batches its requests and outlives a device fault.

pip install fastapi uvicorn sentence-transformers
python examples/embedding_server.py            # the first GPU, else the CPU
curl localhost:8000/embed -H 'content-type: application/json' -d '{"text": "some text"}'
"""

import argparse
import asyncio
import contextlib
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI, HTTPException

import gpuactors as ga

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
UNAVAILABLE = ga.OverloadedError, ga.DeviceFaultError, ga.WorkerLostError, ga.ClosedError


class Embedder(ga.GpuService):
    """Lives in a child process, and is built again in a new one after a fault."""

    def __init__(self, device_id):
        from sentence_transformers import SentenceTransformer  # Only the child needs it.

        where = "cpu" if device_id.backend == "host" else str(device_id)
        self.model = SentenceTransformer(MODEL, device=where)

    @ga.batched(max_size=32, max_wait=0.004)
    def embed(self, texts):
        return self.model.encode(texts, show_progress_bar=False).tolist()


def make_app(device, timeout, max_pending):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        model = ga.supervise(
            Embedder, device, run_limit=60, max_pending=max_pending, on_full="raise"
        )
        async with model as app.state.model:  # Leaving it finishes accepted calls, then the child.
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/embed")
    async def embed(text: Annotated[str, Body(embed=True, max_length=10_000)]):
        try:
            async with asyncio.timeout(timeout):  # Cancels the call, so it leaves its batch.
                return {"vector": await app.state.model.run(Embedder.embed, text)}
        except TimeoutError:
            raise HTTPException(504, "the model did not answer in time") from None
        except UNAVAILABLE as error:
            raise HTTPException(503, type(error).__name__, {"Retry-After": "1"}) from None

    @app.get("/health")
    async def health():
        stats = app.state.model.stats()  # Answers at once, however busy the model is.
        if stats.health != "healthy":
            raise HTTPException(503, stats.health)
        return {"health": stats.health, "pending": stats.pending, "batches": stats.calls}

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--timeout", type=float, default=10, help="seconds for each request")
    parser.add_argument("--max-pending", type=int, default=256, help="requests that may wait")
    options = parser.parse_args()
    app = make_app(options.device, options.timeout, options.max_pending)
    uvicorn.run(app, host="127.0.0.1", port=options.port, access_log=False)
