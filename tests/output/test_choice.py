"""However a reply's bytes are cut into tokens, and its tokens into steps, it reads as the whole text does."""

import asyncio
from itertools import accumulate
from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fastdeploy_lite.config import Config
from fastdeploy_lite.entrypoints.serving.generation import generate
from fastdeploy_lite.metrics.metrics import Metrics
from fastdeploy_lite.output.choice import Runs, join
from fastdeploy_lite.output.reply import Reply
from fastdeploy_lite.request import EngineLimits, Finish, Label
from tests.support.cuts import every_cut, random_cuts
from tests.support.replies import (
    ANSWER_END,
    CLOSER,
    END_OF_TEXT,
    OPENER,
    OwnBytes,
    deltas_of,
    job_for,
    labelled,
    outputs_of,
)

# Few letters, so that stop strings overlap; wide characters and wide whitespace; characters cut short.
CHARACTERS = ["a", "a", "b", "b", "\n", " ", "é", "\u3000", "🦩"]
ATOMS = [*(each.encode() for each in CHARACTERS), "🦩".encode()[:3], "é".encode()[1:]]
ENDINGS = {"length": [], "end of text": [END_OF_TEXT], "end of answer": [(Label.MARKER, ANSWER_END)]}


def texts(most_bytes):
    atoms = st.lists(st.sampled_from(ATOMS), min_size=1 + most_bytes // 3, max_size=most_bytes)
    return atoms.map(lambda atoms: b"".join(atoms)[:most_bytes])


@st.composite
def replies(draw, most_bytes):
    answer = draw(texts(most_bytes))
    text = answer.decode(errors="ignore")
    # Parts of the answer, and parts with an ending that may let them down.
    stops = st.builds(
        lambda start, size, more: text[start : start + size] + more,
        st.integers(0, len(text)),
        st.integers(1, 5),
        st.sampled_from(["", *CHARACTERS[:5]]),
    )
    job = {name: draw(st.booleans()) for name in ("follows_marker", "wraps_answer", "verbatim")}
    job["include_stop_str_in_output"] = draw(st.booleans())
    job["stop"] = draw(st.lists(stops.filter(bool), max_size=3))
    job["min_tokens"] = draw(st.just(0) | st.integers(0, 6))
    return answer, job, draw(st.sampled_from(list(ENDINGS)))


def expected_answer(pieces, job, ending, earlier_tokens):
    """The content, why it ended, and how many of `pieces` and the ending were used."""
    strips = (job.follows_marker or earlier_tokens) and not job.verbatim
    shown = [each.decode(errors="ignore") for each in accumulate(pieces, initial=b"")]
    shown = [each.lstrip() if strips else each for each in shown]
    text = shown[-1]
    for end in range(1, len(text) + 1):
        if sizes := [len(stop) for stop in job.stop if text[:end].endswith(stop)]:
            used = next(count for count, each in enumerate(shown) if len(each) >= end)
            if earlier_tokens + used > job.params.min_tokens:
                return (
                    text[: end if job.params.include_stop_str_in_output else end - max(sizes)],
                    "stop",
                    used,
                )
    if ending == "end of answer" and job.answer_end_id and not job.verbatim:
        text = text.removesuffix("\n")
    return text, "length" if ending == "length" else "stop", len(pieces) + len(ENDINGS[ending])


def check(job, ending, pieces, thoughts=()):
    thinking = [OPENER, *labelled(Label.THINKING, thoughts), CLOSER] if thoughts else []
    tokens = [*thinking, *labelled(Label.ANSWER, pieces), *ENDINGS[ending]]
    whole = join(deltas_of(job, tokens, Finish.LENGTH if ending == "length" else Finish.STOP))
    assert whole.reasoning == (b"".join(thoughts).decode(errors="ignore").lstrip() if thoughts else None)
    assert (whole.content, whole.finish_reason, len(whole.token_ids) - len(thinking)) == expected_answer(
        pieces, job, ending, len(thinking)
    )


@given(replies(7))
@example((b"aabaabb", {"stop": ["aabb", "abaabbb"]}, "length"))
@example((b"abab", {"stop": ["abab", "ba"]}, "length"))
@example((b"abab", {"stop": ["ab"], "min_tokens": 1}, "length"))
@example((b"a\nb\n\n", {"stop": ["\n\nb"], "wraps_answer": True}, "end of answer"))
@example((b"a\n\n", {"min_tokens": 6, "wraps_answer": True}, "end of answer"))
def test_every_cut_of_a_short_answer(reply):
    answer, fields, ending = reply
    job = job_for(**fields)
    for pieces in every_cut(answer):
        check(job, ending, pieces)


@settings(max_examples=30)
@given(texts(5), replies(4))
@example(" 🦩".encode()[:-1], ("🦩".encode()[-1:] + b" a", {}, "length"))
def test_every_cut_on_both_sides_of_a_closer(thought, reply):
    answer, fields, ending = reply
    job = job_for(**fields)
    for thoughts in every_cut(thought):
        for pieces in every_cut(answer):
            check(job, ending, pieces, thoughts)


@given(st.just(b"") | texts(30), replies(90), st.integers().map(Random))
def test_random_cuts_of_a_long_reply(thought, reply, random):
    answer, fields, ending = reply
    for thoughts, pieces in zip(random_cuts(thought, random), random_cuts(answer, random), strict=True):
        check(job_for(**fields), ending, pieces, thoughts)


def test_text_is_held_only_while_it_could_become_a_stop_string():
    deltas = deltas_of(
        job_for(["aab", "c\n"]), labelled(Label.ANSWER, [b"xa", b"a", b"a", b"c", b"\xc3", b"\xa9"])
    )
    assert [delta.content for delta in deltas] == ["x", "", "a", "aa", "", "cé"]


@pytest.mark.parametrize(("stop", "content", "used"), [("bb", "aéb c", 10), ("éb", "a", 8)])
def test_every_way_to_group_tokens_into_steps(stop, content, used):
    """A step may have tokens past a stop string, while another choice keeps the call open."""
    answer = labelled(Label.ANSWER, [b"\na\xc3", b"\xa9", b"b", b" ", b"c"])
    outputs = outputs_of([OPENER, *labelled(Label.THINKING, [b"\n\xc3", b"\xa9"]), CLOSER, *answer])
    outputs += outputs_of([(Label.ANSWER, b"z")], choice=1)
    metrics = Metrics(Config(), EngineLimits(64, 64, 0, 0, 1, 1))

    async def deliver(steps, inbox):
        for step in [[None], *steps]:
            for output in step:
                inbox.put_nowait(output)
            await asyncio.sleep(0)

    async def read(steps):
        inbox, reply = asyncio.Queue(), Reply([job_for([stop], n=2)], OwnBytes())
        engine = SimpleNamespace(submit=lambda *_: inbox, release=lambda _: None)
        delivery = asyncio.create_task(deliver(steps, inbox))
        deltas = [delta async for batch in generate(engine, metrics, None, reply, 0) for delta in batch]
        await delivery
        runs = Runs()
        runs.extend(deltas)
        (whole, _), usage = reply.whole_choices(runs.deltas), reply.usage()
        return whole.reasoning, whole.content, usage.reasoning_tokens, usage.completion_tokens

    assert {asyncio.run(read(steps)) for steps in every_cut(outputs)} == {("é", content, 2, used)}
