"""Runs every op on small random inputs before a GPU is trusted: a wrong kernel gives fluent, wrong text."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.model_executor.ops import layout
from fastdeploy_lite.model_executor.ops.device import Bf16, Device, Records, widen
from fastdeploy_lite.model_executor.ops.interface import (
    AttentionShape,
    Axis,
    Gelu,
    Norm,
    Ops,
    Qkv,
    Router,
    VisionExperts,
    Weight,
    make_batch,
    with_places,
)
from fastdeploy_lite.model_executor.ops.native import NativeOps
from fastdeploy_lite.model_executor.ops.reference_sampling import keyed_sample, sampling_probabilities
from fastdeploy_lite.model_executor.pre_and_post_process import Sampler
from fastdeploy_lite.request import Label, Markers, Phase, Request, Sampling, Vocabulary

# Rounding to bf16 moves a number by at most this share of itself, and no op rounds more than five times.
ROUNDING = 2.0**-8
TOLERANCE = 5 * ROUNDING
QUANTIZATION_ERRORS = {8: 0.01, 4: 0.12}  # of the worst row, by bits
WIDTH, INNER, VOCABULARY, PROMPT = 96, 80, 300, 70


def random_bf16(rng: np.random.Generator, *shape: int, scale: float = 1) -> Bf16:
    values = (rng.standard_normal(shape) * scale).astype(np.float32)
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def relative_error(actual: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    """Of the worst row."""
    return float((np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max())


def make_picks(device: Device, picks: Sequence[tuple[int, int, int]]) -> Records:
    return Records.of(device, np.array(picks, layout.PICK))


def check_kernels(device: Device, reference: Ops) -> None:
    ops = NativeOps(device, PROMPT, PROMPT)
    for (name, actual), (_, expected) in zip(_model_results(ops), _model_results(reference), strict=True):
        _require(name, relative_error(actual, expected) < TOLERANCE)
    _check_sampler(ops)
    for bits, error in QUANTIZATION_ERRORS.items():
        _check_quantized(NativeOps(device, PROMPT, PROMPT, bits), error)


def _require(op: str, matches: bool) -> None:
    if not matches:
        raise StartupError(f"The GPU's {op} does not match the reference. Use --device cpu, and report this.")


def _model_results(ops: Ops) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Many rows and one row take different kernels, and so do the two sizes of head."""
    rng = np.random.default_rng(0)

    def matrix(outputs: int, inputs: int) -> Bf16:
        return random_bf16(rng, outputs, inputs, scale=inputs**-0.5)

    norm = Norm(ops.vector(rng.uniform(0.5, 1.5, WIDTH).astype(np.float32)), 1e-3)
    table, square = ops.weight(matrix(VOCABULARY, WIDTH)), ops.weight(matrix(WIDTH, WIDTH))
    gate_up = ops.gated_weight(matrix(INNER, WIDTH), matrix(INNER, WIDTH))
    down = ops.weight(matrix(WIDTH, INNER))
    router = Router(ops.activation(widen(matrix(3, WIDTH))), ops.vector(np.zeros(3, np.float32)), 2, 1, True)

    def bank(count: int, inner: int) -> tuple[Weight, Weight]:
        gate_ups = ops.gated_weight(*(matrix(inner, WIDTH) for _ in range(2 * count)))
        return gate_ups, ops.stacked_weight(*(matrix(WIDTH, inner) for _ in range(count)))

    experts = bank(4, 16)
    vision = VisionExperts(ops.activation(widen(matrix(3, WIDTH))), router.bias, *bank(3, 8))
    for head_dim in (64, 128):
        shape = AttentionShape(kv_heads=2, heads=4, head_dim=head_dim, block_size=16)
        bias, head_norms = (
            ops.vector(rng.uniform(0.5, 1, heads * head_dim).astype(np.float32)) for heads in (8, 2)
        )
        cache, weights = (
            ops.cache(shape, 5),
            Qkv(ops.weight(matrix(8 * head_dim, WIDTH)), True, bias, head_norms),
        )
        frequencies = ops.vector(rng.uniform(0, 1, head_dim // 2).astype(np.float32))
        for start, rows in ((0, PROMPT), (PROMPT, 1)):
            tokens = rng.integers(VOCABULARY, size=rows).tolist()
            batch = make_batch(ops.device, (tokens, start, (3, 0, 4, 1, 2)), lone_rows=int(rows == 1))
            picks = make_picks(ops.device, [(row, 0, 0) for row in reversed(range(rows))])
            first, second, third = (
                ops.activation(rng.standard_normal((rows, WIDTH), np.float32)) for _ in range(3)
            )
            yield "embed", ops.read(ops.embed(batch, table), rows)
            rotation = ops.rotation(batch, shape, frequencies)
            yield "rotation", ops.read(rotation, rows)
            qkv = ops.project_qkv(batch, shape, cache, first, norm, weights, rotation)
            yield "project_qkv", ops.read(qkv, rows)[:, : shape.heads * head_dim]
            yield "attend", ops.read(ops.attend(batch, shape, cache, qkv), rows)
            yield "layer_norm", ops.read(normed := ops.layer_norm(batch, first, norm, norm.scale), rows)
            yield "add_bias", ops.read(ops.add_bias(batch, normed, norm.scale, gelu=Gelu.TANH), rows)
            yield "logits", ops.read(ops.logits(picks, first, norm, table), rows)
            yield "project", ops.read(ops.add_projection(batch, second, first, square), rows)
            yield "add_gated_mlp", ops.read(ops.add_gated_mlp(batch, third, norm, gate_up, down), rows)
            yield "add_experts", ops.read(ops.add_experts(batch, first, norm, router, *experts), rows)

    places = [(7 * row, 40 - row, row * row + 3, row % 2) for row in range(5)]
    batch = with_places(ops.device, make_batch(ops.device, ([0] * len(places), 0, [0])), places)
    axes = Records.of(ops.device, rng.integers(len(Axis), size=shape.head_dim // 2).astype(layout.INDEX))
    yield "rotation by axis", ops.read(ops.rotation(batch, shape, frequencies, axes=axes), len(places))
    hidden = ops.activation(rng.standard_normal((len(places), WIDTH), np.float32))
    hidden = ops.add_experts(batch, hidden, norm, router, *experts, vision)
    yield "add_experts by modality", ops.read(hidden, len(places))
    for gelu in (Gelu.QUICK, Gelu.ERF):
        # Far below zero, the forms of GELU differ by more than the tolerance.
        values = ops.activation(rng.uniform(-5, -4.7, (len(places), WIDTH)).astype(np.float32))
        yield (
            f"{gelu.name.lower()} GELU",
            ops.read(ops.add_bias(batch, values, norm.scale, gelu=gelu), len(places)),
        )


def _check_quantized(ops: NativeOps, allowed_error: float) -> None:
    rng = np.random.default_rng(0)
    exact, inputs = random_bf16(rng, PROMPT, 128), rng.standard_normal((PROMPT, 128), np.float32)
    weight = ops.weight(exact)
    stored = ops.read(ops.embed(make_batch(ops.device, (range(PROMPT), 0, [0])), weight), PROMPT)
    _require("quantization", relative_error(stored, widen(exact)) < allowed_error)
    for rows in (1, PROMPT):
        product = ops.project(make_batch(ops.device, ([0] * rows, 0, [0])), ops.activation(inputs), weight)
        _require(
            "quantized product", relative_error(ops.read(product, rows), inputs[:rows] @ stored.T) < TOLERANCE
        )


def _check_sampler(ops: NativeOps) -> None:
    """Three thoughts, and then a closer that the model did not choose."""
    closer, prompt, budget = 0, [5, 6], 3
    vocabulary = Vocabulary([b"a"] * VOCABULARY, (), Markers(None, closer, (closer,)))
    sampling = Sampling(seed=1, top_k=40, top_p=0.9, repetition_penalty=1.3, logit_bias={closer: -100})
    sampler = Sampler(ops.device, vocabulary, slots=1, max_length=8, max_picks=1)
    sampler.admit(0, Request(0, prompt, 6, sampling, phase=Phase.THINKING, thinking_budget=budget), prompt)
    raw = np.random.default_rng(0).standard_normal((1, VOCABULARY), np.float32)
    logits, logprobs = ops.activation(raw), raw[0] - np.log(np.exp(raw).sum())
    output: list[int] = []
    for position in range(budget + 1):
        picks = make_picks(ops.device, [(0, 0, len(prompt) + position)])
        sampler.sample(picks, logits)
        sampler.post_process(picks)
        ((token, label, _, _),), (scores,) = sampler.outcomes(1), sampler.score(logits, [1])
        if position < budget:
            probabilities = sampling_probabilities(raw[0], sampling, prompt, output)
            _require("sample", token == keyed_sample(probabilities, sampling.seed, 0, position))
        expected = (True, Label.MARKER) if position == budget else (False, Label.THINKING)
        _require("post_process_normal", (token == closer, label) == expected)
        _require("score", scores is not None and abs(scores.logprob - logprobs[token]) < 1e-4)
        output.append(token)
    sampler.mask([np.full((1, -(-VOCABULARY // 32)), 1 << 7, np.uint32).tobytes()])
    sampler.sample(make_picks(ops.device, [(0, 0, len(prompt) + len(output))]), logits)
    _require("grammar mask", sampler.outcomes(1)[0][0] % 32 == 7)
