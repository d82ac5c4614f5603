"""A model that writes whatever a test's script says, where the rules and the grammar let it."""

import numpy as np

from fastdeploy_lite import LLM, SamplingParams
from fastdeploy_lite.input.conversation import Conversation
from tests.support.server import user


def scripted_model(folder, max_model_len=512, **options):
    llm = LLM(folder, speculative_config={"method": None}, max_model_len=max_model_len, **options)
    runner, tokenizer = llm._engine._runner, llm._model.tokenizer
    forward = runner.forward

    def reply(script, messages="Hi", *, tools=(), **fields):
        """Each of the script's words is a wish, which stands until it has been written."""
        wishes = [token for word in script for token in tokenizer.encode(word)]

        def scripted(plan):
            forward(plan)
            (span,) = plan.spans
            if not plan.admissions and wishes and wishes[:1] == span.tokens:
                wishes.pop(0)
            logits = np.zeros(len(tokenizer.token_bytes), np.float32)
            logits[wishes[0] if wishes else tokenizer.token_id("<|im_end|>")] = 9
            runner._device.kernels.upload(logits, runner._logits[runner.weights.decoder], 0)

        runner.forward = scripted
        options = {name: fields.pop(name) for name in fields.keys() & Conversation.model_fields}
        params = SamplingParams(**{"temperature": 0, "max_tokens": 90, "reasoning_max_tokens": 2} | fields)
        (result,) = llm.chat(
            user(messages) if isinstance(messages, str) else messages, params, tools=list(tools), **options
        )
        return result.outputs, tokenizer.decode(result.outputs.token_ids)

    return reply
