"""A checkpoint's MTP head. A wrong draft changes no reply, so the drafts are held to transformers."""

import numpy as np
import pytest
import torch

from fastdeploy_lite import LLM, SamplingParams
from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.request import Request, Sampling
from tests.gpu.random_model import (
    HYBRID,
    HYBRID_EXPERTS,
    TINY,
    run_to_the_end,
    start_engine,
    write_random_model,
)
from tests.support.hybrid import add_mtp_head
from tests.support.models import NEVER_CLOSE
from tests.support.server import user

# Tokens take every expert, since any rounding can swap two that nearly tie.
FAMILIES = {
    "Qwen3_5Text": HYBRID,
    "Qwen3_5MoeText": HYBRID | HYBRID_EXPERTS | {"num_experts": 3, "head_dim": 32},
    "Ernie4_5_Moe": {"moe_num_experts": 3, "moe_k": 3, "moe_intermediate_size": 40},
}


@torch.no_grad()
def head_logprobs(model, head, known, drafts):
    """Each draft starts from the head's own last result."""
    tokens = torch.tensor([known + drafts])
    before = model.model(tokens[:, : len(known) - 1], use_cache=False).last_hidden_state
    for end in range(len(known), tokens.shape[1] + 1):
        embedded, positions = model.model.embed_tokens(tokens[:, 1:end]), torch.arange(end - 1)[None]
        result = head(embedded, before, model.model.rotary_emb(embedded, positions), None, positions, None)
        before = torch.cat([before, result[:, -1:]], 1)
    return model.lm_head(before[0, -1]).log_softmax(0).numpy()


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_are_transformers_through_chunks_hits_and_rejections(
    cpu_device, eager_drafts, tmp_path, family
):
    model, head = add_mtp_head(
        write_random_model(tmp_path, family, **TINY | FAMILIES[family] | {"vocab_size": 320})
    )
    engine = start_engine(cpu_device, tmp_path, "auto", max_num_batched_tokens=20)
    draft, errors, depths = engine._runner.draft, [], set()

    def checked_draft(plan, rivals):
        samples = draft(plan, rivals)
        for span, ((_, scores),) in zip(plan.spans, samples, strict=True):
            (sequence,) = (
                each for each in engine.resource_manager.running.values() if each.slot == span.slot
            )
            if len(sequence.drafts) < 3:
                ours = np.array(scores.top_logprobs)
                exact = head_logprobs(model, head, sequence.tokens, sequence.drafts)[scores.top_ids]
                errors.append(np.abs(ours - ours[0] - (exact - exact[0])).max())
                depths.add(len(sequence.drafts))
        return samples

    engine._runner.draft = checked_draft
    prompt = np.random.default_rng(0).integers(5, 300, 33).tolist()
    for prompts in ([prompt, prompt[:2]], [[*prompt[:32], 7]]):
        requests = [Request(i, each, 7, Sampling(seed=i, temperature=3)) for i, each in enumerate(prompts)]
        outputs = run_to_the_end(engine, requests)
    stats = engine.stats()
    assert outputs[0][0].prompt.cached_tokens == 32 and stats.drafts > stats.accepted_drafts > 0
    assert depths == {0, 1, 2} and max(errors) < 0.1


def test_budgets_are_exact_under_its_drafts(hybrid_model, eager_drafts):
    llm, budgets = LLM(hybrid_model, speculative_config={"method": "mtp"}), list(range(1, 17))
    common = {"max_tokens": 30, "temperature": 2, "logit_bias": NEVER_CLOSE, "reasoning_wrap_up": ""}
    params = [SamplingParams(**common, reasoning_max_tokens=budget, seed=budget) for budget in budgets]
    results = [llm.chat([user("Hi")], each)[0] for each in params]
    assert [result.usage.reasoning_tokens for result in results] == budgets
    assert all(result.outputs.text for result in results)
    assert llm._engine.stats().accepted_drafts > 5 * len(budgets)


def test_asking_for_a_head_that_is_not_there_stops_start_up(thinking_model):
    with pytest.raises(StartupError, match="has no MTP head"):
        LLM(thinking_model, speculative_config={"method": "mtp"})
