"""Runs every op on small random inputs before a GPU is trusted: a wrong kernel gives fluent, wrong text."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.model_executor.ops import layout
from fastdeploy_lite.model_executor.ops.device import Bf16, Device, Records, widen
from fastdeploy_lite.model_executor.ops.interface import (
    Activation,
    AttentionShape,
    Axis,
    Batch,
    DeltaShape,
    DeltaWeights,
    Gelu,
    Norm,
    Ops,
    Qkv,
    Router,
    Vector,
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
BLOCKS = (3, 0, 4, 1, 2)

Results = Iterator[tuple[str, NDArray[np.float32]]]


def random_bf16(rng: np.random.Generator, *shape: int, scale: float = 1) -> Bf16:
    values = (rng.standard_normal(shape) * scale).astype(np.float32)
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def relative_error(actual: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    """Of the worst row."""
    return float((np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max())


def make_picks(device: Device, picks: Sequence[tuple[int, int, int]]) -> Records:
    return Records.of(device, np.array(picks, layout.PICK))


def with_states(device: Device, batch: Batch, state_rows: Sequence[tuple[int, int, int, int]]) -> Batch:
    return batch._replace(state_rows=Records.of(device, np.array(state_rows, layout.STATE_ROW)))


def random_delta_weights(ops: Ops, shape: DeltaShape, rng: np.random.Generator) -> DeltaWeights:
    rates = np.geomspace(0.01, 1, shape.value_heads), rng.uniform(-1, 1, shape.value_heads)
    return DeltaWeights(
        filter=ops.activation(rng.standard_normal((shape.taps, shape.channels), np.float32)),
        rates=ops.vector(np.concatenate(rates, dtype=np.float32)),
        norm=Norm(ops.vector(rng.uniform(0.5, 1.5, shape.value_dim).astype(np.float32)), 1e-3),
    )


def check_kernels(device: Device, reference: Ops) -> None:
    ops = NativeOps(device, PROMPT, PROMPT)
    for (name, actual), (_, expected) in zip(_Trial(ops).results(), _Trial(reference).results(), strict=True):
        _require(name, relative_error(actual, expected) < TOLERANCE)
    _check_sampler(ops)
    for bits, error in QUANTIZATION_ERRORS.items():
        _check_quantized(NativeOps(device, PROMPT, PROMPT, bits), error)


def _require(op: str, matches: bool) -> None:
    if not matches:
        raise StartupError(f"The GPU's {op} does not match the reference. Use --device cpu, and report this.")


class _Trial:
    """Gives any ops the same inputs."""

    def __init__(self, ops: Ops) -> None:
        self._ops, self._rng = ops, np.random.default_rng(0)
        self._norm = Norm(self._vector(WIDTH, 0.5, 1.5), 1e-3)

    def results(self) -> Results:
        return chain(self._dense(), self._small(), self._experts(), self._recurrent(), self._attention())

    def _dense(self) -> Results:
        ops, norm = self._ops, self._norm
        table, square = ops.weight(self._matrix(VOCABULARY)), ops.weight(self._matrix(WIDTH))
        gate_up = ops.gated_weight(self._matrix(INNER), self._matrix(INNER))
        down = ops.weight(self._matrix(WIDTH, INNER))
        for batch, rows in self._steps():
            picks = make_picks(ops.device, [(row, 0, 0) for row in reversed(range(rows))])
            first, second, third = (self._activation(rows) for _ in range(3))
            yield "embed", ops.read(ops.embed(batch, table), rows)
            yield "project", ops.read(ops.add_projection(batch, second, first, square), rows)
            yield "project with a norm", ops.read(ops.project(batch, first, square, norm), rows)
            yield "logits", ops.read(ops.logits(picks, first, norm, table), rows)
            yield "add_gated_mlp", ops.read(ops.add_gated_mlp(batch, third, norm, gate_up, down), rows)

    def _small(self) -> Results:
        ops, norm, rows = self._ops, self._norm, 5
        batch, values = make_batch(ops.device, ([0] * rows, 14, BLOCKS)), self._activation(rows)
        yield "layer_norm", ops.read(normed := ops.layer_norm(batch, values, norm, norm.scale), rows)
        yield "add_bias", ops.read(ops.add_bias(batch, normed, norm.scale, gelu=Gelu.TANH), rows)
        for gelu in (Gelu.QUICK, Gelu.ERF):
            # Far below zero, the forms of GELU differ by more than the tolerance.
            low = ops.activation(self._rng.uniform(-5, -4.7, (rows, WIDTH)).astype(np.float32))
            yield f"{gelu.name.lower()} GELU", ops.read(ops.add_bias(batch, low, norm.scale, gelu=gelu), rows)
        yield "gate", ops.read(ops.gate(batch, self._activation(rows), values), rows)
        cache, later = (
            ops.hidden_cache(WIDTH, 16, len(BLOCKS)),
            make_batch(ops.device, ([0] * rows, 15, BLOCKS)),
        )
        ops.keep_hidden(batch, 16, cache, values, norm)
        yield "cache of hidden states", ops.read(ops.recall_hidden(later, 16, cache), rows)

    def _experts(self) -> Results:
        ops, norm = self._ops, self._norm

        def bank(count: int, inner: int) -> tuple[Weight, Weight]:
            gate_ups = ops.gated_weight(*(self._matrix(inner) for _ in range(2 * count)))
            return gate_ups, ops.stacked_weight(*(self._matrix(WIDTH, inner) for _ in range(count)))

        gates, vision_gates = (ops.activation(widen(self._matrix(count))) for count in (4, 3))
        router, experts = Router(gates, ops.vector(np.zeros(3, np.float32)), 2, 1, True), bank(4, 16)
        for batch, rows in self._steps():
            hidden = ops.add_experts(batch, self._activation(rows), norm, router, *experts)
            yield "add_experts", ops.read(hidden, rows)
        batch, vision = self._placed_batch(), VisionExperts(vision_gates, router.bias, *bank(3, 8))
        router = router._replace(gates=ops.activation(widen(self._matrix(3))))
        hidden = ops.add_experts(batch, self._activation(batch.rows.count), norm, router, *experts, vision)
        yield "add_experts by modality", ops.read(hidden, batch.rows.count)

    def _recurrent(self) -> Results:
        """A prompt that saves a snapshot, a row that is computed again, and a start from the snapshot."""
        ops, shape, none = self._ops, DeltaShape(1, 2, 128, 64, taps=4, pending=2), layout.NO_SNAPSHOT
        states, weights = ops.states(shape, 2, 2), random_delta_weights(ops, shape, self._rng)
        for start, state_rows in (
            (0, [(1, 10, none, 1 if row == 9 else none) for row in range(12)]),
            (11, [(1, 11, none, none)]),
            (10, [(0, 10, 1, none)]),
        ):
            rows = len(state_rows)
            batch = with_states(ops.device, make_batch(ops.device, ([0] * rows, start, BLOCKS)), state_rows)
            projected = self._activation(rows, shape.channels + shape.outputs)
            controls = self._activation(rows, 2 * shape.value_heads)
            yield (
                "delta_rule",
                ops.read(ops.delta_rule(batch, shape, states, projected, controls, weights), rows),
            )

    def _attention(self) -> Results:
        """Each size of head has its own kernels."""
        ops = self._ops
        for head_dim, kv_heads in ((64, 2), (128, 2), (256, 1)):
            shape = AttentionShape(kv_heads, 2 * kv_heads, head_dim, block_size=16)
            cache, outputs = ops.cache(shape, len(BLOCKS)), 4 * kv_heads * head_dim
            bias, head_norms = self._vector(outputs, 0.5, 1), self._vector(2 * head_dim, 0.5, 1)
            weights = Qkv(ops.weight(self._matrix(outputs)), True, bias, head_norms)
            frequencies = self._vector(head_dim // 2, 0, 1)
            for batch, rows in self._steps():
                rotation, hidden = ops.rotation(batch, shape, frequencies), self._activation(rows)
                yield "rotation", ops.read(rotation, rows)
                qkv = ops.project_qkv(batch, shape, cache, hidden, self._norm, weights, rotation)
                yield "project_qkv", ops.read(qkv, rows)[:, : shape.heads * head_dim]
                yield "attend", ops.read(ops.attend(batch, shape, cache, qkv), rows)
        batch = make_batch(ops.device, ([0], 2, BLOCKS), lone_rows=1)
        yield "attend without position 0", ops.read(ops.attend(batch, shape, cache, qkv, skip_first=True), 1)
        batch = self._placed_batch()
        axes = Records.of(ops.device, self._rng.integers(len(Axis), size=head_dim // 2).astype(layout.INDEX))
        yield (
            "rotation by axis",
            ops.read(ops.rotation(batch, shape, frequencies, axes=axes), batch.rows.count),
        )

    def _steps(self) -> Iterator[tuple[Batch, int]]:
        """Many rows and one row take different kernels."""
        for start, rows in ((0, PROMPT), (PROMPT, 1)):
            tokens = self._rng.integers(VOCABULARY, size=rows).tolist()
            yield make_batch(self._ops.device, (tokens, start, BLOCKS), lone_rows=int(rows == 1)), rows

    def _placed_batch(self) -> Batch:
        device, places = self._ops.device, [(7 * row, 40 - row, row * row + 3, row % 2) for row in range(5)]
        return with_places(device, make_batch(device, ([0] * len(places), 0, BLOCKS)), places)

    def _matrix(self, outputs: int, inputs: int = WIDTH) -> Bf16:
        return random_bf16(self._rng, outputs, inputs, scale=inputs**-0.5)

    def _vector(self, size: int, least: float, most: float) -> Vector:
        return self._ops.vector(self._rng.uniform(least, most, size).astype(np.float32))

    def _activation(self, rows: int, width: int = WIDTH) -> Activation:
        return self._ops.activation(self._rng.standard_normal((rows, width), np.float32))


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
