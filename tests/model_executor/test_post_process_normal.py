"""The thinking state machine, driven through the real ops by a made-up model."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fastdeploy_lite.config import Config
from fastdeploy_lite.model_executor.ops.device import Records
from fastdeploy_lite.model_executor.pre_and_post_process import Sampler
from fastdeploy_lite.model_executor.self_check import make_picks
from fastdeploy_lite.reasoning.budget import thinking_budget
from fastdeploy_lite.request import (
    Finish,
    Label,
    Markers,
    Phase,
    Request,
    Sampling,
    ThinkingEnd,
    ThinkingRules,
    Vocabulary,
)
from fastdeploy_lite.sampling_params import SamplingParams
from fastdeploy_lite.step import Interruption
from tests.support.thinking_rules import expected_reply

TEXTS = [b"", b"", b"<think>", b"</think>", b"\n", b"a", b"b", b"<response>", b"<call>", b"", b""]
TEXTS += [b"\xf0\x9f", b"\x98", b"\x80"]
EOS, OTHER_EOS, OPEN, CLOSE, SPACE, A, B, RESPONSE, CALL, TURN, PAD, LEAD, MIDDLE, TAIL = range(len(TEXTS))
SHORT, LONG = Markers(OPEN, CLOSE, (CLOSE,)), Markers(OPEN, CLOSE, (SPACE, CLOSE, SPACE, RESPONSE))
WRAPPED = Markers(OPEN, CLOSE, (SPACE, CLOSE, SPACE), answer_opener=(RESPONSE, SPACE))
FORMATS = [SHORT, LONG, WRAPPED]
PROMPT = [A, B]


def vocabulary_with(markers):
    return Vocabulary(TEXTS, (EOS, OTHER_EOS), markers, hidden_runs=((TURN, PAD),))


def new_sampler(device, markers):
    return Sampler(device, vocabulary_with(markers), slots=2, max_length=64, max_picks=8)


def generate(device, request, wishes, markers=SHORT, preempt_at=(), allowed=None):
    """`wishes` has, for each position, the tokens that the model would like to write, the dearest first."""
    sampler, tokens, outcomes, slot = new_sampler(device, markers), list(PROMPT), [], 0
    sampler.admit(slot, request, tokens)
    while not outcomes or not outcomes[-1][2]:
        if len(outcomes) in preempt_at:
            slot = 1 - slot
            sampler.admit(slot, request, tokens)
        wish = wishes[min(len(outcomes), len(wishes) - 1)]
        logits = np.zeros((1, len(TEXTS)), np.float32)
        logits[0, A] = 1
        logits[0, wish] = np.arange(len(wish), 0, -1) + 1
        picks = make_picks(device, [(0, slot, len(tokens))])
        sampler.mask([allowed and np.array([[sum(1 << token for token in allowed)]], np.uint32)])
        sampler.sample(picks, Records.of(device, logits).buffer)
        sampler.post_process(picks)
        outcomes += sampler.outcomes(1)
        tokens.append(outcomes[-1][0])
    return outcomes


def request(max_tokens=12, phase=Phase.THINKING, budget=2, **sampling):
    return Request(
        0, PROMPT, max_tokens, Sampling(temperature=0, **sampling), phase=phase, thinking_budget=budget
    )


@pytest.mark.parametrize(
    ("asked", "markers", "wishes", "expected"),
    [
        (request(5), SHORT, [[B]], [B, B, CLOSE, B, B]),
        (request(3, budget=-1), SHORT, [[B]], [B, B, B]),
        (request(2, budget=0), SHORT, [[B]], [CLOSE, B]),
        (request(3, Phase.UNDECIDED, 0), SHORT, [[OPEN, CLOSE, B]], [OPEN, CLOSE, B]),
        (request(2, Phase.UNDECIDED, 0), SHORT, [[CLOSE, B]], [B, B]),
        (request(4), SHORT, [[TURN, PAD, B]], [TURN, TURN, CLOSE, B]),
        (request(phase=Phase.ANSWERING, stop_token_ids=[PAD]), SHORT, [[TURN, PAD]], [PAD]),
        (request(5, budget=0), WRAPPED, [[B]], [SPACE, CLOSE, SPACE, B, B]),
        (request(6, budget=0), WRAPPED, [[RESPONSE]], [SPACE, CLOSE, SPACE, RESPONSE, SPACE, RESPONSE]),
        (request(5, budget=0), WRAPPED, [[RESPONSE]] * 4 + [[B]], [SPACE, CLOSE, SPACE, A, B]),
        (request(5, Phase.UNDECIDED, 1), SHORT, [[OPEN, B]], [OPEN, B, CLOSE, B, B]),
        (request(phase=Phase.UNDECIDED), SHORT, [[CLOSE, EOS]], [EOS]),
        (request(), SHORT, [[OTHER_EOS], [EOS, SPACE], [EOS, OTHER_EOS, B], [EOS]], [CLOSE, SPACE, B, EOS]),
        (request(4, ignore_eos=True), SHORT, [[EOS]], [EOS, EOS, CLOSE, A]),
        (request(5), SHORT, [[SPACE]], [SPACE, SPACE, CLOSE, SPACE, A]),
        (
            request(budget=0),
            SHORT,
            [[B], [LEAD], [EOS, MIDDLE], [EOS, TAIL], [EOS]],
            [CLOSE, LEAD, MIDDLE, TAIL, EOS],
        ),
        (request(stop_token_ids=[B]), SHORT, [[B]], [B, B, CLOSE, B, B]),
        (request(phase=Phase.ANSWERING, min_tokens=2, stop_token_ids=[B]), SHORT, [[B, EOS]], [A, A, B]),
        (request(4, Phase.ANSWERING, bad_words=[[B, B]]), SHORT, [[B]], [B, A, B, A]),
        (request(7), LONG, [[B]], [B, B, SPACE, CLOSE, SPACE, RESPONSE, B]),
        (request(), LONG, [[EOS]], [CLOSE, SPACE, RESPONSE, A, EOS]),
        (request(3, Phase.ANSWERING), None, [[CLOSE]], [CLOSE, CLOSE, CLOSE]),
    ],
)
def test_the_rules_decide_the_tokens(device, asked, markers, wishes, expected):
    assert [outcome[0] for outcome in generate(device, asked, wishes, markers)] == expected


@pytest.mark.parametrize(
    ("asked", "allowed", "wishes", "expected"),
    [
        (request(5), [A], [[B]], [B, B, CLOSE, A, A]),
        (request(4, Phase.UNDECIDED, 1), [A], [[OPEN, B]], [OPEN, B, CLOSE, A]),
        (request(3, Phase.UNDECIDED, 0), [A], [[OPEN, B]], [OPEN, CLOSE, A]),
        (request(1, Phase.ANSWERING, logit_bias={B: 100, A: -100}), [A], [[B]], [A]),
        (request(1, Phase.ANSWERING, logit_bias={B: 100}, bad_words=[[B]]), [A, B], [[B]], [A]),
        (request(1, Phase.ANSWERING, bad_words=[[B]]), [B], [[A]], [B]),
        (request(9, Phase.ANSWERING, min_tokens=5), [EOS], [[A]], [EOS]),
        (request(2, Phase.ANSWERING, stop_token_ids=[B]), [B], [[A]], [B, B]),
    ],
)
def test_forcing_beats_the_grammar_which_beats_bans_which_beat_bias(device, asked, allowed, wishes, expected):
    assert [outcome[0] for outcome in generate(device, asked, wishes, allowed=allowed)] == expected


@pytest.mark.parametrize(("must_call", "expected"), [(False, [RESPONSE, SPACE, A]), (True, [A, A, A])])
def test_a_grammar_leaves_the_answer_s_opener_free_unless_a_call_must_come(device, must_call, expected):
    asked = replace(request(3, Phase.ANSWERING), must_call=must_call)
    assert [outcome[0] for outcome in generate(device, asked, [[RESPONSE]], WRAPPED, allowed=[A])] == expected


@pytest.mark.parametrize(
    ("rules", "budget", "expected"),
    [
        (ThinkingRules(call_opener=CALL), 2, [B, CALL, B, B, B, B]),
        (ThinkingRules(call_opener=CALL, wrap_up=(A,)), 3, [B, CALL, B, B, B, B]),
        (ThinkingRules(call_opener=CALL), 1, [B, SPACE, CLOSE, SPACE, B, B]),
        (ThinkingRules(2, wait=(A,), call_opener=CALL), 2, [B, A, SPACE, CLOSE, SPACE, B]),
        (ThinkingRules(), 2, [B, CALL, SPACE, CLOSE, SPACE, B]),
    ],
    ids=["ends it", "before the wrap-up", "budget first", "under the minimum", "mused"],
)
def test_a_call_s_opener_may_end_the_thinking_and_no_closer_then_follows(device, rules, budget, expected):
    asked = replace(request(6, budget=budget), thinking_rules=rules)
    outcomes = generate(device, asked, [[B], [CALL], [B]], WRAPPED, preempt_at=(2, 3))
    assert [outcome[0] for outcome in outcomes] == expected
    if CLOSE not in expected:
        assert outcomes[1] == (CALL, Label.ANSWER, Finish.UNFINISHED, ThinkingEnd.MODEL)


wishes = st.lists(st.lists(st.integers(0, len(TEXTS) - 1), max_size=3, unique=True), min_size=1, max_size=20)


@settings(max_examples=150)
@given(
    wishes,
    st.sampled_from(FORMATS),
    st.sampled_from([Phase.UNDECIDED, Phase.THINKING]),
    st.none() | st.integers(0, 30),
    st.integers(6, 24),
    st.sets(st.integers(1, 24)),
)
def test_any_model_keeps_its_budget_and_answers(
    device, reference, wishes, markers, phase, wanted, max_tokens, preempt_at
):
    params = SamplingParams(reasoning_max_tokens=wanted)
    budget = thinking_budget(params, max_tokens, markers.still_to_write(phase), Config(), answer_first=False)
    asked = request(max_tokens, phase, budget)
    outcomes = generate(device, asked, wishes, markers)
    assert generate(device, asked, wishes, markers, preempt_at) == outcomes
    assert generate(reference.device, asked, wishes, markers) == outcomes

    tokens, labels, _, ends = map(list, zip(*outcomes, strict=True))
    thinks = phase == Phase.THINKING or tokens[0] == OPEN
    assert len(tokens) <= max_tokens and OPEN not in tokens[1:] and tokens.count(CLOSE) == thinks
    assert labels.count(Label.THINKING) <= budget
    if thinks:
        (end,) = filter(None, ends)
        assert (end == ThinkingEnd.BUDGET) == (labels.count(Label.THINKING) == budget)
        answer = b"".join(TEXTS[token] for token, label, *_ in outcomes if label == Label.ANSWER)
        assert answer.decode(errors="ignore").strip()


def test_the_op_itself_forces_the_closer_and_stops_accepting_drafts_there(device):
    sampler = new_sampler(device, SHORT)
    sampler.admit(0, request(budget=2), [*PROMPT, B, B, B, B])
    sampler.admit(1, request(max_tokens=2, budget=-1), [*PROMPT, A, A])
    picks = make_picks(
        device, [(0, 0, length) for length in range(2, 7)] + [(0, 1, length) for length in range(2, 5)]
    )
    sampler.propose([B] * 5 + [A] * 3)
    sampler.post_process(picks)
    outcomes = sampler.outcomes(8)
    thinking, rejected = [Label.THINKING] * 2, [Label.REJECTED]
    assert [outcome[1] for outcome in outcomes] == [
        *thinking,
        Label.MARKER,
        *rejected * 2,
        *thinking,
        *rejected,
    ]
    assert outcomes[2] == (CLOSE, Label.MARKER, Finish.UNFINISHED, ThinkingEnd.BUDGET)
    assert outcomes[6][2] == Finish.LENGTH


def follow_the_rules(device, rng, asked, markers, rankings, interruption=None):
    """Checks each token against the independent model, through random drafts and preemptions."""
    vocabulary = vocabulary_with(markers)
    expected, finish = expected_reply(asked, vocabulary, rankings, interruption)
    whole = PROMPT + [each.token for each in expected]
    sampler = Sampler(device, vocabulary, slots=1, max_length=len(whole) + 1, max_picks=8)
    logits = np.full((len(rankings), len(TEXTS)), -99, np.float32)
    np.put_along_axis(logits, np.array(rankings), -np.arange(len(rankings[0]), dtype=np.float32), axis=1)
    outcomes = []
    while len(outcomes) < len(expected):
        done, length = len(outcomes), len(PROMPT) + len(outcomes)
        # The host learns of an interruption between steps, so no step runs past one.
        due = interruption and length >= interruption.length
        last = min(interruption.length, len(whole)) if interruption and not due else len(whole)
        drafts = []
        if readmitted := not outcomes or rng.random() < 0.5:
            drafts = whole[length : min(length + rng.integers(8), last - 1)]
            drafts = [token if rng.random() < 0.9 else int(rng.integers(len(TEXTS))) for token in drafts]
            sampler.admit(0, asked, whole[:length] + drafts)
        if due and (readmitted or length == interruption.length):
            sampler.interrupt(0, interruption)
        count = len(drafts) + 1
        picks = make_picks(device, [(row, 0, length + row) for row in range(count)])
        sampler.sample(picks, Records.of(device, logits[done : done + count]).buffer)
        sampled = [outcome[0] for outcome in sampler.outcomes(count)]
        sampler.post_process(picks)
        accepted = [outcome for outcome in sampler.outcomes(count) if outcome[1] != Label.REJECTED]
        assert len(accepted) == 1 + np.cumprod(np.equal(drafts, whole[length : length + len(drafts)])).sum()
        for (token, label, _, end), sample, wanted in zip(accepted, sampled, expected[done:], strict=False):
            assert (token, label, end) == (wanted.token, wanted.label, wanted.end)
            assert sample == token or not wanted.forced
        outcomes += accepted
    assert [outcome[2] for outcome in outcomes] == [Finish.UNFINISHED] * (len(expected) - 1) + [finish]
    return next(filter(None, (each.end for each in expected)), None)


def test_random_requests_follow_an_independent_model_of_the_rules(device):
    rng, ends = np.random.default_rng(0), set()

    def phrase(least):
        return tuple(rng.choice([SPACE, A, B, RESPONSE], rng.integers(least, 4)).tolist())

    for _ in range(250):
        budget, wrap_up, max_tokens = int(rng.integers(-1, 14)), phrase(0), int(rng.integers(1, 28))
        rules = ThinkingRules(
            min_tokens=int(rng.choice([0, rng.integers(12)])),
            wait=phrase(1),
            closes_on_new_line=bool(rng.integers(2)),
            call_opener=CALL if rng.integers(2) else None,
            wrap_up=wrap_up if budget < 0 or 2 * len(wrap_up) <= budget else (),
        )
        asked = replace(
            request(max_tokens, Phase(rng.choice([0, 1, 1, 2])), budget),
            thinking_rules=rules,
            max_answer_tokens=int(rng.integers(1, 8)) if rng.random() < 0.5 else None,
        )
        reason = rng.choice([ThinkingEnd.NOT_HERE, ThinkingEnd.DEADLINE, ThinkingEnd.CLIENT])
        interruption = Interruption(reason, len(PROMPT) + rng.integers(10)) if reason else None
        rankings = [rng.permutation(LEAD).tolist() for _ in range(max_tokens)]
        ends.add(follow_the_rules(device, rng, asked, FORMATS[rng.integers(3)], rankings, interruption))
    assert ends == {None, ThinkingEnd.MODEL, ThinkingEnd.BUDGET, ThinkingEnd.DEADLINE, ThinkingEnd.CLIENT}


@pytest.mark.parametrize(
    ("lead", "span", "slips", "guard", "end"),
    [
        (0, 1, [], True, ThinkingEnd.LOOP),
        (0, 64, [], True, ThinkingEnd.LOOP),
        (1, 64, [], True, ThinkingEnd.LOOP),
        (201, 7, [], True, ThinkingEnd.LOOP),
        (255, 63, [], True, ThinkingEnd.LOOP),
        (0, 2, [255], True, ThinkingEnd.LOOP),
        (30, 12, [100, 280], True, ThinkingEnd.LOOP),
        (0, 65, [], True, ThinkingEnd.BUDGET),
        (0, 3, [250, 500], True, ThinkingEnd.BUDGET),
        (0, 1, [], False, ThinkingEnd.BUDGET),
    ],
)
def test_the_loop_guard_fires_at_the_very_token_that_completes_a_loop(device, lead, span, slips, guard, end):
    rng, words = np.random.default_rng(span), [SPACE, A, B]
    thoughts = np.concatenate([rng.choice(words, lead), np.resize(rng.choice(words, span), 560 - lead)])
    thoughts[slips] = RESPONSE
    rules = ThinkingRules(min_tokens=999, wait=(RESPONSE,), wrap_up=(B, A), loop_guard=guard)
    asked = replace(request(560, budget=550), thinking_rules=rules, max_answer_tokens=1)
    rankings = [[token, B if token == A else A] for token in thoughts.tolist()]
    assert follow_the_rules(device, rng, asked, SHORT, rankings) == end
