"""The scheduler under random traffic, with a stand-in for the cache that remembers what each block holds."""

from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from msgspec import msgpack

from fastdeploy_lite.config import Config
from fastdeploy_lite.engine.sched.resource_manager_v1 import ResourceManagerV1
from fastdeploy_lite.request import Finish, Label, Request, ThinkingEnd, TokenOutput
from fastdeploy_lite.step import StepPlan, StepResult

BLOCK, BLOCKS, SLOTS = 2, 9, 4


def next_tokens(sequence):
    tokens = list(sequence.tokens)
    for draft in [*sequence.drafts, None]:
        tokens.append(sum(tokens) % 2)
        finished = len(tokens) == len(sequence.request.prompt) + sequence.request.max_tokens
        yield TokenOutput(
            sequence.request.id, tokens[-1], Label.ANSWER, Finish(finished), ThinkingEnd.NOT_HERE
        )
        if finished or draft != tokens[-1]:
            return


def outputs_of(chunks):
    return StepResult(
        [output for chunk in chunks if chunk.picks for output in next_tokens(chunk.sequence)], {}
    )


def contents(sequence, position):
    return sequence.request.salt, sequence.drafted_from(0)[: position + 1]


def run_step(manager):
    chunks = manager.schedule()
    manager.commit(outputs_of(chunks))
    return chunks


class Traffic(RuleBasedStateMachine):
    @initialize(budget=st.integers(1, 12), caching=st.booleans(), snapshots=st.sampled_from([0, 0, 1, 3, 20]))
    def start(self, budget, caching, snapshots):
        config = Config(
            block_size=BLOCK, max_num_seqs=SLOTS, max_num_batched_tokens=budget, enable_prefix_caching=caching
        )
        self.manager, self.budget = ResourceManagerV1(config, BLOCKS, num_snapshots=snapshots), budget
        self.cache, self.slots, self.owed, self.requests = {}, {}, {}, 0
        self.passed_over, self.states, self.snapshots = Counter(), {}, {}

    @rule(
        prompts=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=8), max_size=4),
        max_tokens=st.integers(1, 10),
        one_call=st.booleans(),
        priority=st.sampled_from([0, 0, 0, 1]),
        salt=st.sampled_from([bytes(32), b"s" * 32]),
    )
    def add(self, prompts, max_tokens, one_call, priority, salt):
        call = self.requests + 1 if one_call else None
        for prompt in prompts:
            self.requests += 1
            self.manager.add(
                Request(self.requests, prompt, max_tokens, call=call, priority=priority, salt=salt)
            )
            self.owed[self.requests] = max_tokens

    @rule(back=st.integers(0, 5))
    def abort(self, back):
        self.manager.remove(self.requests - back)
        self.owed.pop(self.requests - back, None)

    @rule(count=st.integers(1, 4), drafts=st.lists(st.integers(0, 1), max_size=4))
    def steps(self, count, drafts):
        for _ in range(count):
            self.step(drafts)

    def drafted(self, chunk, drafts):
        for token in drafts if chunk.decodes else ():
            if self.manager.lend(chunk.sequence):
                chunk.sequence.drafts.append(token)
        return chunk._replace(end=chunk.end + len(chunk.sequence.drafts))

    def step(self, drafts=()):
        chunks = self.manager.schedule()
        assert bool(chunks) == bool(self.owed)
        self.check_that_no_call_waits_behind_a_larger_one()
        assert sum(chunk.end - chunk.start for chunk in chunks) <= self.budget
        chunks = [self.drafted(chunk, drafts) for chunk in chunks]
        plan = self.manager.plan(chunks, lambda _: None, 0)
        assert msgpack.decode(msgpack.encode(plan), type=StepPlan) == plan
        for sequence, start, end, admitted in chunks:
            assert start < end
            if admitted:
                assert len(sequence.blocks) * BLOCK >= len(sequence.tokens)
                self.slots[sequence.slot] = sequence
            for position in range(start, end):
                self.cache[sequence.blocks[position // BLOCK], position % BLOCK] = contents(
                    sequence, position
                )
        for sequence, _, end, _ in chunks:
            assert self.slots[sequence.slot] is sequence
            for position in range(end):
                assert self.cache[sequence.blocks[position // BLOCK], position % BLOCK] == contents(
                    sequence, position
                )
        if self.manager.snapshots:
            self.follow_recurrent_state(chunks, plan.spans)
        outputs = outputs_of(chunks)
        self.manager.commit(outputs)
        for output in outputs.outputs:
            self.owed[output.request_id] -= 1
            if output.finish:
                assert self.owed.pop(output.request_id) == 0

    def follow_recurrent_state(self, chunks, spans):
        """A state is the tokens that it has taken in. A snapshot is not read in the step that writes it."""
        saved = {}
        for (sequence, *_), span in zip(chunks, spans, strict=True):
            settled, state = self.states.get(span.slot, (0, None))
            if span.load is not None or not span.start:
                settled, state = (
                    span.start,
                    self.snapshots[span.load] if span.start else contents(sequence, -1),
                )
                assert len(state[1]) == span.start
            assert settled <= span.start and settled <= span.settled < span.end
            assert (state[0], state[1][: span.start]) == contents(sequence, span.start - 1)
            self.states[span.slot] = span.settled, contents(sequence, span.end - 1)
            for end, snapshot in (span.saves or {}).items():
                if span.start < end <= span.end:
                    assert snapshot not in saved and all(snapshot != other.load for other in spans)
                    saved[snapshot] = contents(sequence, end - 1)
        self.snapshots |= saved

    def check_that_no_call_waits_behind_a_larger_one(self):
        """Unless the step has no tokens to spare, or a preemption for blocks has just held admissions."""
        manager = self.manager
        shares = Counter(sequence.call for sequence in manager.running.values())
        for first in manager.waiting.firsts():
            id_, known = first.request.id, len(first.tokens)
            outranks = not shares[first.call] and any(
                shares[call] > 1 and call[0] >= first.call[0] for call in shares
            )
            is_passed_over = outranks and len(manager.running) == SLOTS and known <= BLOCK * manager.pool.free
            self.passed_over[id_] = is_passed_over * (self.passed_over[id_] + 1)
            assert self.passed_over[id_] <= 8

    @invariant()
    def every_block_and_request_is_accounted_for(self):
        manager = self.manager
        held = Counter(block for sequence in manager.running.values() for block in sequence.blocks)
        assert all(manager.pool.holders(block) == held[block] for block in range(BLOCKS))
        assert all(len(each.blocks) <= -(-len(each.tokens) // BLOCK) for each in manager.running.values())
        assert manager.pool.free + len(held) == BLOCKS
        if manager.snapshots:
            pool, running = manager.snapshots.pool, manager.running.values()
            held = Counter(each for sequence in running for each in (sequence.load, *sequence.saves.values()))
            assert all(pool.holders(snapshot) == held[snapshot] for snapshot in range(pool.size))
        assert sorted([*manager.running, *manager.waiting]) == sorted(self.owed)
        assert len({sequence.slot for sequence in manager.running.values()}) == len(manager.running) <= SLOTS

    def teardown(self):
        if hasattr(self, "manager"):
            for _ in range(40 * len(self.owed)):
                self.step()
            assert not self.owed and self.manager.pool.free == BLOCKS


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=200, stateful_step_count=30)


def manager_with(*prompts, blocks):
    manager = ResourceManagerV1(Config(block_size=BLOCK, max_num_seqs=9, max_num_batched_tokens=99), blocks)
    for index, prompt in enumerate(prompts):
        manager.add(Request(index, prompt, max_tokens=4))
    return manager


def test_admission_sums_the_blocks_of_a_step():
    manager = manager_with([1] * 4, [2] * 4, [3] * 4, blocks=5)
    assert [chunk.sequence.request.id for chunk in manager.schedule()] == [0, 1]


def test_the_newest_request_is_preempted_and_goes_first_afterwards():
    manager = manager_with([1] * 2, [2] * 2, [3] * 2, [4] * 8, blocks=4)
    run_step(manager)
    run_step(manager)
    assert (list(manager.running), list(manager.waiting), manager.stats().preemptions) == ([0, 1], [2, 3], 1)


def test_prompts_in_one_step_share_their_prefix():
    chunks = manager_with([1, 2, 3, 4, 5], [1, 2, 3, 4, 6], [1, 2, 3, 4], blocks=9).schedule()
    rows = {chunk.sequence.request.id: (chunk.start, chunk.end) for chunk in chunks}
    assert rows == {0: (0, 5), 1: (4, 5), 2: (2, 4)}


def steps_until_done(manager, request_id, meanwhile=lambda step: None, most=400):
    for step in range(1, most):
        meanwhile(step)
        run_step(manager)
        if request_id not in {*manager.running, *manager.waiting}:
            return step
    raise AssertionError("it starved")


def busy_manager(blocks=400, **options):
    config = Config(block_size=BLOCK, max_num_seqs=SLOTS, max_num_batched_tokens=16, **options)
    return ResourceManagerV1(config, blocks)


HOGS = {
    "many choices": [Request(index, [1] * 5, 40, call=0) for index in range(30)],
    "many prompts": [Request(index, [index] * 9, 1, call=0) for index in range(300)],
    "a long prompt": [Request(0, list(range(700)), 1)],
    "a prompt that waits for blocks": [Request(0, [1] * 200, 200), Request(1, [2] * 650, 1)],
    "choices that fill the cache": [Request(index, [index] * 264, 2, call=0) for index in range(6)],
    "a lower priority": [Request(index, [index], 99, priority=1) for index in range(9)],
}


@pytest.mark.parametrize("hog", HOGS)
@pytest.mark.parametrize("head_start", [1, 15])
def test_a_small_call_is_served_at_once_behind(hog, head_start):
    manager = busy_manager()
    for request in HOGS[hog]:
        manager.add(request)
    for _ in range(head_start):
        run_step(manager)
    manager.add(Request(-1, [7, 8, 9, 7, 8, 9, 7, 8, 9, 7], 4))
    assert steps_until_done(manager, -1) <= 5


@settings(max_examples=30)
@given(st.integers(1, 70), st.integers(1, 12), st.integers(1, 9), st.booleans())
def test_endless_small_calls_starve_no_large_one(large, small, max_tokens, in_pairs):
    manager = busy_manager(blocks=40)

    def arrive(step):
        for index in range(3 * step, 3 * step + 3 * (len(manager.waiting) < 9)):
            manager.add(Request(index, [index] * small, max_tokens, call=3 * step if in_pairs else None))
        if step == 5:
            manager.add(Request(-1, [-1] * large, 3))

    for step in range(1, 6):
        arrive(step)
        run_step(manager)
    assert steps_until_done(manager, -1, lambda step: arrive(step + 5)) < 120


def test_two_large_calls_share_the_slots_and_then_preempt_no_more():
    manager = busy_manager()
    for call in (0, 100):
        for index in range(call, call + 9):
            manager.add(Request(index, [index] * 3, 50, call=call))
        for _ in range(9):
            run_step(manager)
    assert sorted(manager.running) == [0, 1, 100, 101] and manager.stats().preemptions == 2


def test_long_prompts_with_one_prefix_compute_it_once():
    manager, rows = busy_manager(), 0
    for index in range(3):
        manager.add(Request(index, [1] * 100 + [index] * (9 - 2 * index), 1))
    while manager.waiting or manager.running:
        rows += sum(chunk.end - chunk.start for chunk in run_step(manager))
    assert rows == 100 + 9 + 7 + 5


@pytest.mark.parametrize(("reserve", "fails"), [(0, True), (2048, False)])
def test_a_decode_node_admits_only_with_room_for_the_output_and_never_preempts_for_fairness(reserve, fails):
    manager = busy_manager(blocks=30, splitwise_role="decode", decode_reserve_tokens=reserve)
    for index in range(24):
        manager.add(Request(index, [index] * 4, 20, call=0))
    run_step(manager)
    manager.add(Request(-1, [1], 1, priority=-1))
    run_step(manager)
    assert not manager.stats().preemptions
    steps_until_done(manager, 23)
    assert bool(manager.stats().preemptions) == fails


@pytest.mark.parametrize(
    ("quickest", "row_seconds", "calls", "rows"),
    [
        (0.004, 0.0003, 2, 256),
        (0.004, 0.002, 1, 175),
        (0.004, 0.002, 2, 60),
        (0.004, 1, 2, 32),
        (0.1, 0.01, 1, 256),
    ],
)
def test_slow_rows_make_for_smaller_steps_unless_every_step_is_slow(quickest, row_seconds, calls, rows):
    manager = ResourceManagerV1(Config(max_num_seqs=SLOTS, max_num_batched_tokens=256), 400)
    manager.pace.record(1, quickest)
    manager.pace.record(128, 128 * row_seconds)
    for index in range(calls):
        manager.add(Request(index, [index] * 999, 1))
    assert sum(chunk.end - chunk.start for chunk in manager.schedule()) == pytest.approx(rows, abs=1)


def hybrid_manager(snapshots):
    config = Config(max_num_seqs=SLOTS, max_num_batched_tokens=256)
    return ResourceManagerV1(config, 4000, num_snapshots=snapshots)


def rows_for(manager, *prompts, max_tokens=1):
    """How many are computed in all, and the first request's tokens at its end."""
    for index, prompt in enumerate(prompts):
        manager.add(Request(index, prompt, max_tokens))
    rows, first = 0, manager.waiting.get(0)
    while manager.waiting or manager.running:
        rows += sum(chunk.end - chunk.start for chunk in run_step(manager))
    return rows, first.tokens


@settings(max_examples=25)
@given(st.integers(1, 1500), st.integers(1, 1500), st.integers(0, 256), st.booleans())
def test_a_next_turn_computes_little_again_with_few_snapshots(prompt, reply, unshared, keeps_reply):
    manager = hybrid_manager(8)
    _, tokens = rows_for(manager, [2] * prompt, max_tokens=reply)
    unshared = unshared if keeps_reply else unshared % 9
    shared = max((len(tokens) if keeps_reply else prompt) - unshared, 0)
    rows, _ = rows_for(manager, [*tokens[:shared], 3])
    assert rows - 1 <= (256 if keeps_reply and unshared else 16 + 8)


def test_prompts_with_one_prefix_compute_its_last_stretch_twice_and_choices_their_last_block():
    assert (
        rows_for(hybrid_manager(9), *([2] * 400 + [last] * 40 for last in range(3, 7)))[0]
        == 400 + 144 + 4 * 40
    )
    assert rows_for(hybrid_manager(9), *[[2] * 100] * 4)[0] == 96 + 4 * 4


def test_a_long_prompt_does_not_push_out_the_snapshots_of_other_chats():
    manager = hybrid_manager(8)
    rows_for(manager, [2] * 100)
    rows_for(manager, [3] * 9000)
    assert rows_for(manager, [2] * 100)[0] == 4


@pytest.mark.parametrize("caching", [True, False])
def test_a_prefill_node_waits_for_a_snapshot_rather_than_lease_blocks_without_one(caching):
    class Lessor(list):
        returned = deque()  # noqa: RUF012

        def grant(self, _, blocks, snapshots):
            self.append((list(blocks.values()), list(snapshots.values())))

    config = Config(max_num_seqs=SLOTS, max_num_batched_tokens=37, enable_prefix_caching=caching)
    manager = ResourceManagerV1(config, 4000, lessor := Lessor(), num_snapshots=4)
    for index in range(12):
        manager.add(Request(index, [index] * (280 + 3 * index), 1, lease=str(index)))
    for ended in range(12):
        for _ in range(40):
            run_step(manager)
        assert len(lessor) - ended <= 4
        lessor.returned.append(lessor[ended])
    assert [len(snapshots) for _, snapshots in lessor] == [1] * 12
