"""Measures the KL divergence of wint8 and wint4 from a checkpoint's own weights, on a text file.

The text is cut into pieces of 512 tokens, and the second half of each is scored, as in llama-perplexity.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from fastdeploy_lite.config import DEFAULT_MODEL
from fastdeploy_lite.host import usable_cores
from fastdeploy_lite.model_executor.hub import locate_model
from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.decoder import Decoder
from fastdeploy_lite.model_executor.models.families import read_model_config
from fastdeploy_lite.model_executor.models.layers import CacheSize
from fastdeploy_lite.model_executor.ops.interface import make_batch
from fastdeploy_lite.model_executor.ops.native import NativeOps
from fastdeploy_lite.model_executor.ops.paddle_device import PaddleDevice, cpu_targets
from fastdeploy_lite.model_executor.self_check import make_picks
from fastdeploy_lite.worker.weights import BITS

PIECE, BLOCK = 512, 16


def logprobs(folder: Path, bits: int, tokens: list[int]) -> Iterator[NDArray[np.float32]]:
    device = PaddleDevice(cpu_targets()[0])
    device.kernels.use_threads(usable_cores())
    ops, blocks = NativeOps(device, PIECE, PIECE, bits), range(PIECE // BLOCK)
    decoder = Decoder(read_model_config(folder), Checkpoint(folder), ops, BLOCK)
    caches = decoder.new_caches(CacheSize(len(blocks)))
    picks = make_picks(device, [(row, 0, 0) for row in range(PIECE // 2, PIECE - 1)])
    for end in range(PIECE, len(tokens) + 1, PIECE):
        hidden = decoder.forward(make_batch(device, (tokens[end - PIECE : end], 0, blocks)), caches)
        logits = ops.read(decoder.logits(picks, hidden), picks.count)
        logits -= logits.max(1, keepdims=True)
        yield logits - np.log(np.exp(logits).sum(1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--pieces", type=int, default=6)
    options = parser.parse_args()
    folder = locate_model(options.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = tokenizer.encode(options.text.read_text("utf-8-sig")).ids[: PIECE * options.pieces]
    if len(tokens) < PIECE:
        raise SystemExit(f"{options.text} has fewer than {PIECE} tokens.")
    exact = list(logprobs(folder, BITS[None], tokens))
    for name in ("wint8", "wint4"):
        pieces = zip(exact, logprobs(folder, BITS[name], tokens), strict=True)
        losses, same = np.hstack(
            [((np.exp(p) * (p - q)).sum(1), p.argmax(1) == q.argmax(1)) for p, q in pieces]
        )
        error = losses.std() / len(losses) ** 0.5
        print(f"{name}: mean KL {losses.mean():.5f} +- {error:.5f}, same top token {same.mean():.1%}")


if __name__ == "__main__":
    main()
