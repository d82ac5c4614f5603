"""From the body of each route to its jobs, its tokens or its text."""

from functools import partial

from fastdeploy_lite.entrypoints.completions import protocol
from fastdeploy_lite.entrypoints.completions.formats import ChatFormat, CompletionFormat
from fastdeploy_lite.entrypoints.serving.calls import Call, Calls
from fastdeploy_lite.errors import RequestError


def parse(calls: Calls, kind: type[protocol.Body], body: bytes) -> protocol.Body:
    call = protocol.parse(kind, body)
    calls.check_model(call.model)
    return call


def prompt_of(calls: Calls, chat: protocol.ChatRequest) -> list[int]:
    return calls.processor.chat_token_ids(chat, chat.sampling_params())


def chat_completion(calls: Calls, body: bytes) -> Call:
    chat = parse(calls, protocol.ChatRequest, body)
    if chat.top_logprobs and not chat.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    params = chat.sampling_params(logprobs=chat.top_logprobs if chat.logprobs else None)
    if (prompt := chat.raw_prompt) is None:
        job = calls.processor.chat(chat, params)
    elif chat.tools or any(message.images for message in chat.messages):
        raise RequestError("Tools and images need the chat template, so send messages for them.", "messages")
    else:
        (job,) = calls.processor.completions(
            [prompt], params, enable_thinking=chat.wants_thinking(), add_special_tokens=False
        )
    return chat, [job], partial(ChatFormat, chat)


def completion(calls: Calls, body: bytes) -> Call:
    call = parse(calls, protocol.CompletionRequest, body)
    if len(call.prompt) * call.n > protocol.MAX_REPLIES:
        raise RequestError(f"Prompts times n is over the limit of {protocol.MAX_REPLIES:,}. Send fewer.", "n")
    scored = call.echo and (call.logprobs is not None or call.max_tokens == 0)
    params = call.sampling_params(
        logprobs=call.logprobs, prompt_logprobs=(call.logprobs or 0) if scored else None
    )
    jobs = calls.processor.completions(
        call.prompt, params, enable_thinking=call.wants_thinking(), add_special_tokens=call.add_special_tokens
    )
    echoes = [
        prompt
        if isinstance(prompt, str) and not call.truncate_prompt_tokens
        else calls.tokenizer.decode(job.prompt)
        for prompt, job in zip(call.prompt, jobs, strict=True)
        if call.echo
    ]
    return call, jobs, partial(CompletionFormat, call, echoes=echoes)


def tokenize(calls: Calls, body: bytes) -> list[int]:
    call = parse(calls, protocol.TokenizeRequest, body)
    if call.prompt is not None:
        if calls.tokenizer.is_plainly_over(call.prompt, protocol.MAX_TOKENIZED):
            message = f"The prompt has over {protocol.MAX_TOKENIZED:,} tokens. Send it in parts."
            raise RequestError(message, "prompt")
        return calls.tokenizer.encode(call.prompt, add_special_tokens=call.add_special_tokens)
    if not hasattr(call, "messages"):
        raise RequestError("Send either prompt or messages.", "prompt")
    return prompt_of(calls, parse(calls, protocol.ChatRequest, body))


def detokenize(calls: Calls, body: bytes) -> str:
    tokens = parse(calls, protocol.DetokenizeRequest, body).tokens
    calls.tokenizer.check_ids(tokens, "tokens")
    return calls.tokenizer.decode(tokens)
