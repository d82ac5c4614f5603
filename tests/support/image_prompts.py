"""What the tests of models with a grid of image tokens share: weights, prompts, and our logits."""

import numpy as np
import torch

from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.decoder import Decoder
from fastdeploy_lite.model_executor.models.families import read_model_config
from fastdeploy_lite.model_executor.models.image_encoder import ImageEncoder
from fastdeploy_lite.model_executor.models.layers import CacheSize
from fastdeploy_lite.model_executor.models.places import places_of
from fastdeploy_lite.model_executor.ops.interface import make_batch, with_places
from fastdeploy_lite.model_executor.ops.native import NativeOps
from fastdeploy_lite.model_executor.self_check import make_picks
from fastdeploy_lite.request import Tile

CHUNK = 13


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if "bias" in name:
            values *= 0.2
        elif "A_log" in name:  # so that some heads remember an image
            values = torch.linspace(-6, 1, len(values))
        else:
            inputs = values[0].numel() if "patch_embed" in name else values.shape[-1]
            values = 1 + 0.2 * values if values.dim() == 1 else values * 1.3 / inputs**0.5
        parameter.data.copy_(values.bfloat16())
    return model.eval()


def prompt_with(images, family, **options):
    """`family` is its module of support, and `options` are for its processor."""
    rng, tokens, tiles = np.random.default_rng(0), [], []
    markers = min(family.IMAGE, family.START)
    for image in images:
        tokens += [*rng.integers(5, markers, 7).tolist(), family.START]
        pixels = family.process([image], do_rescale=False, do_normalize=False, **options)["pixel_values"]
        data, count = pixels.byte().numpy().tobytes(), len(pixels) // 4
        tiles.append(Tile(len(tokens), len(tokens) + count, data[:32], data, image.size[::-1]))
        tokens += [family.IMAGE] * count + [family.END]
    return tokens + rng.integers(5, markers, 9).tolist(), tiles


def native(device):
    return lambda rows: NativeOps(device, rows, rows)


def our_logits(ops_for, folder, tokens, tiles):
    config, checkpoint, ops = read_model_config(folder), Checkpoint(folder), ops_for(CHUNK)
    decoder, encoder = Decoder(config, checkpoint, ops, 16), ImageEncoder(config, checkpoint, ops_for)
    embeddings = {at: row for tile in tiles for at, row in enumerate(encoder.embeddings(tile), tile.start)}
    caches, pieces = decoder.new_caches(CacheSize(8)), []
    for start in range(0, len(tokens), CHUNK):
        end = min(start + CHUNK, len(tokens))
        batch = make_batch(ops.device, (tokens[start:end], start, range(8)))
        batch = with_places(ops.device, batch, places_of(config.vision, tokens[start:end], tiles, start))
        images = [(at - start, row[None]) for at, row in embeddings.items() if start <= at < end]
        picks = make_picks(ops.device, [(row, 0, 0) for row in range(end - start)])
        pieces.append(ops.read(decoder.logits(picks, decoder.forward(batch, caches, images)), picks.count))
    return np.concatenate(pieces)
