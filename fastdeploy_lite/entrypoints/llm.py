"""Offline generation: the server's engine, in this process."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any

from tqdm import tqdm

from fastdeploy_lite.config import DEFAULT_MODEL, Config
from fastdeploy_lite.engine.engine import Engine
from fastdeploy_lite.errors import RequestError, StartupError
from fastdeploy_lite.input.conversation import Conversation
from fastdeploy_lite.input.processor import InputProcessor
from fastdeploy_lite.input.served_model import ServedModel
from fastdeploy_lite.job import Job
from fastdeploy_lite.output.choice import Delta, Runs
from fastdeploy_lite.output.reply import Reply, Usage
from fastdeploy_lite.output.tool_calls import ToolCall
from fastdeploy_lite.request import Scores
from fastdeploy_lite.sampling_params import SamplingParams
from fastdeploy_lite.worker.devices import start_runner

Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True, slots=True)
class CompletionOutput:
    text: str
    reasoning_content: str | None
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[Scores]
    finish_reason: str | None
    reasoning_end_reason: str | None


@dataclass(frozen=True, slots=True)
class RequestOutput:
    prompt_token_ids: list[int]
    prompt_logprobs: list[Scores]
    choices: list[CompletionOutput]
    usage: Usage

    @property
    def outputs(self) -> CompletionOutput:
        """The first choice, which is the only one unless `n` is set."""
        return self.choices[0]


class LLM:
    def __init__(self, model: str | PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        """`options` are the server's engine flags, such as `max_model_len=4096`."""
        config = Config.checked(model=fspath(model), **options)
        if config.splitwise_role != "mixed":
            raise StartupError("splitwise_role is for the server; LLM is always mixed.")
        self._model = ServedModel(config)
        self._engine = Engine(start_runner(config, self._model.folder, self._model.vocabulary))
        self._processor = InputProcessor(self._model, config, self._engine.limits.max_model_len)
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continues one prompt or many, each as text or token ids."""
        many: Any = (
            [prompts] if isinstance(prompts, str) or (prompts and isinstance(prompts[0], int)) else prompts
        )

        def job(prompt: Any, params: SamplingParams) -> Job:
            text_or_ids = prompt if isinstance(prompt, str) else list(map(int, prompt))
            return self._processor.completions([text_or_ids], params)[0]

        return self._run(_jobs(job, many, sampling_params), use_tqdm)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[RequestOutput]:
        """Replies to one conversation or many. `options` are a chat request's, such as `enable_thinking`."""
        if unknown := options.keys() - Conversation.model_fields.keys():
            raise TypeError(f"chat() got an unexpected keyword argument {min(unknown)!r}")
        many = [messages] if messages and isinstance(messages[0], Mapping) else messages

        def job(turns: Any, params: SamplingParams) -> Job:
            return self._processor.chat(Conversation.model_validate({"messages": turns, **options}), params)

        return self._run(_jobs(job, many, sampling_params), use_tqdm)

    def _run(self, jobs: list[Job], use_tqdm: bool) -> list[RequestOutput]:
        reply = Reply(jobs, self._model.tokenizer.shown_bytes)
        requests, runs = reply.requests_arrived_at(time.monotonic()), Runs()
        item_of = {request.id: index for index, job in enumerate(jobs) for request in job.requests}
        with self._lock, tqdm(desc="Replies", total=len(requests), disable=not use_tqdm) as bar:
            try:
                prepared = [self._engine.prepare(request) for request in requests]
                for request, grammars in zip(requests, prepared, strict=True):
                    with _naming_item(item_of[request.id], len(jobs)):
                        self._engine.add(request, grammars)
                while self._engine.busy:
                    for output in self._engine.step():
                        writer = reply.writers[output.request_id]
                        if not writer.finished:
                            with _naming_item(item_of[output.request_id], len(jobs)):
                                runs.extend([writer.write(output)])
                            bar.update(writer.finished)
                        if writer.finished:
                            self._engine.abort(output.request_id)
            except BaseException:
                self._engine.reset()
                raise
        choices = iter(reply.whole_choices(runs.deltas))
        return [_result(job, [next(choices) for _ in job.requests], reply.usage([job])) for job in jobs]


@contextmanager
def _naming_item(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if count == 1:
            raise
        cause = error if isinstance(error, RequestError) else RequestError("")
        message = f"The item at index {index}: {error}"
        raise RequestError(message, cause.param, status=cause.status, code=cause.code) from error


def _jobs(job: Callable[[Any, SamplingParams], Job], items: Sequence[Any], params: Params) -> list[Job]:
    if params is None or isinstance(params, SamplingParams):
        params = [params or SamplingParams()] * len(items)
    if len(params) != len(items):
        raise RequestError(f"There are {len(items)} prompts but {len(params)} sampling_params.")
    jobs = []
    for index, pair in enumerate(zip(items, params, strict=True)):
        with _naming_item(index, len(items)):
            jobs.append(job(*pair))
    return jobs


def _result(job: Job, choices: list[Delta], usage: Usage) -> RequestOutput:
    outputs = [
        CompletionOutput(
            choice.content,
            choice.reasoning,
            choice.tool_calls,
            choice.token_ids,
            list(choice.scores),
            choice.finish_reason,
            choice.reasoning_end_reason,
        )
        for choice in choices
    ]
    return RequestOutput(job.prompt, list(choices[0].prompt_scores), outputs, usage)
