import asyncio
import time
from contextlib import closing
from types import SimpleNamespace

from fastdeploy_lite.config import Config
from fastdeploy_lite.engine import client
from fastdeploy_lite.request import Request, Tile, Vocabulary
from tests.gpu.random_model import EOS, TINY, write_random_model


def test_health_allows_for_encoding_only_while_an_image_is_open(tmp_path, monkeypatch):
    async def check():
        vocabulary = Vocabulary([b"a"] * TINY["vocab_size"], (EOS,), None)
        with closing(client.EngineClient()) as engine:
            limits = await engine.start(Config(max_model_len=128), tmp_path, vocabulary, "127.0.0.1")
            # A silence that text cannot explain, but encoding thousands of patches for each token can.
            silence = 1.1 * max(client.LEAST_PATIENCE_SECONDS, 2 * limits.slowest_step_seconds())
            monkeypatch.setattr(client, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + silence))
            monkeypatch.setattr(engine, "_send", lambda _: None)
            engine.submit([Request(0, [5], 1)])
            assert not engine.healthy
            engine.submit([Request(1, [5], 1, tiles=[Tile(0, 1, b"", bytes(3 * 1024 * 1024))])])
            assert engine.healthy
            engine.release([1])
            assert not engine.healthy

    write_random_model(tmp_path, **TINY)
    asyncio.run(check())
