"""The rules of docs/thinking.md, written for clarity and with none of the op's state."""

from typing import NamedTuple

from fastdeploy_lite.request import UNLIMITED, Finish, Label, Phase, ThinkingEnd


class Written(NamedTuple):
    token: int
    label: Label
    forced: bool = False  # known before the model is asked
    end: ThinkingEnd = ThinkingEnd.NOT_HERE


def ends_in_a_loop(thoughts):
    window = thoughts[-256:]
    return len(window) == 256 and any(window[span:] == window[:-span] for span in range(1, 65))


def expected_reply(request, vocabulary, rankings, interruption=None):
    """What is written and how it finishes, for a model that ranks the tokens thus at each position."""
    rules, markers, eos, reply = request.thinking_rules, vocabulary.markers, set(vocabulary.eos_ids), []
    opener, closer, budget = markers.think_start_id, markers.think_end_id, request.thinking_budget

    hidden = [token for first, last in vocabulary.hidden_runs for token in range(first, last + 1)]

    def wish(*banned):
        return next(token for token in rankings[len(reply)] if token not in banned)

    def tokens(label):
        return [each.token for each in reply if each.label == label]

    def why_it_must_end():
        thoughts = tokens(Label.THINKING)
        if budget != UNLIMITED and len(thoughts) + len(rules.wrap_up) >= budget:
            return ThinkingEnd.BUDGET
        if rules.loop_guard and ends_in_a_loop(thoughts):
            return ThinkingEnd.LOOP
        if interruption and len(request.prompt) + len(reply) >= interruption.length:
            return interruption.reason
        return None

    def is_within_a_line():
        return reply and not vocabulary.token_bytes[reply[-1].token].endswith(b"\n")

    def think():
        rest_of_wait = []
        while not (end := why_it_must_end()):
            token, too_soon = wish(opener), len(tokens(Label.THINKING)) < rules.min_tokens
            if rest_of_wait:
                yield Written(rest_of_wait.pop(0), Label.THINKING, True)
            elif too_soon and token in (closer, *eos, rules.call_opener, rules.wait[0]):
                first, *rest_of_wait = rules.wait
                yield Written(first, Label.THINKING)
            elif token == rules.call_opener:
                yield Written(token, Label.ANSWER, end=ThinkingEnd.MODEL)
                return
            elif token == closer != markers.closer[0] and rules.closes_on_new_line and is_within_a_line():
                yield Written(markers.closer[0], Label.THINKING)
            elif token in (closer, *eos):
                yield Written(closer, Label.MARKER, end=ThinkingEnd.MODEL)
                rest = markers.closer[markers.closer.index(closer) + 1 :]
                yield from (Written(token, Label.MARKER, True) for token in rest)
                return
            else:
                yield Written(token, Label.THINKING)
        yield from (Written(token, Label.THINKING, True) for token in rules.wrap_up)
        yield from close(end)

    def close(end):
        yield Written(markers.closer[0], Label.MARKER, True, end)
        yield from (Written(token, Label.MARKER, True) for token in markers.closer[1:])

    def unfit_wrapper():
        fits = len(reply) + len(markers.answer_opener) < request.max_tokens
        return () if fits else markers.answer_opener[:1]

    def write():
        thinks = request.phase == Phase.THINKING
        ended = why_it_must_end()
        must_open = rules.min_tokens > 0 and not ended
        may_open = request.phase == Phase.UNDECIDED
        if may_open and (must_open or wish(closer, *hidden, *unfit_wrapper()) == opener):
            thinks = True
            yield Written(opener, Label.MARKER, must_open)
        if thinks:
            yield from close(ended) if may_open and ended else think()
        blank = [token for token, text in enumerate(vocabulary.token_bytes) if not text.strip()]
        may_wrap = True
        while True:
            answer = tokens(Label.ANSWER)
            is_last = len(reply) + 1 == request.max_tokens or len(answer) + 1 == request.max_answer_tokens
            owed = thinks and all(token in blank for token in answer)
            may_wrap = may_wrap and all(token in blank for token in answer)
            too_soon = () if not owed else blank if is_last else eos
            token = wish(opener, closer, *hidden, *too_soon, *unfit_wrapper() * may_wrap)
            if may_wrap and token in markers.answer_opener[:1]:
                may_wrap = False
                yield Written(token, Label.MARKER)
                yield from (Written(token, Label.MARKER, True) for token in markers.answer_opener[1:])
            else:
                yield Written(token, Label.MARKER if token in eos else Label.ANSWER)

    writing = write()
    while True:
        reply.append(next(writing))
        if reply[-1].token in eos:
            return reply, Finish.STOP
        if len(reply) == request.max_tokens or len(tokens(Label.ANSWER)) == request.max_answer_tokens:
            return reply, Finish.LENGTH
