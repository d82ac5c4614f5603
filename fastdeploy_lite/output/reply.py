"""All the choices of one API call."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.job import Job
from fastdeploy_lite.output.choice import ChoiceWriter, Delta, join
from fastdeploy_lite.request import Request

SHOWN_ID_CHARACTERS = 200
MOST_WHOLE_LOGPROBS = 2**25  # 8 bytes each


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int


class Reply:
    def __init__(self, jobs: Sequence[Job], shown_bytes: list[bytes]) -> None:
        self.name = ""  # the id that the client is told
        self.given_id: str | None = None  # the caller's X-Request-Id
        self.call: int | None = None  # what the scheduler counts it as part of. None: it is a call of its own
        self.jobs = jobs
        self.requests = [request for job in jobs for request in job.requests]
        self.job_of_choice = [job for job in jobs for _ in job.requests]
        self.writers = {
            request.id: ChoiceWriter(index, self.job_of_choice[index], shown_bytes)
            for index, request in enumerate(self.requests)
        }

    @property
    def names(self) -> list[str]:
        return [name for name in (self.name, self.given_id) if name]

    @property
    def title(self) -> str:
        """What errors and the log call it."""
        return f"{self.name} ({self.given_id[:SHOWN_ID_CHARACTERS]!r})" if self.given_id else self.name

    def requests_arrived_at(self, arrived: float) -> list[Request]:
        call = self.requests[0].id if self.call is None and self.requests else self.call
        return [replace(request, arrived=arrived, call=call) for request in self.requests]

    def check_whole_size(self) -> None:
        """A reply that is not streamed is held until its last token."""
        most = sum(
            tokens * (alternatives + 1)
            for each in self.requests
            for tokens, alternatives in (
                (each.max_tokens, each.logprobs),
                (len(each.prompt), each.prompt_logprobs),
            )
            if alternatives is not None
        )
        if most > MOST_WHOLE_LOGPROBS:
            raise RequestError(
                f"This reply could have {most:,} log-probabilities; the limit is {MOST_WHOLE_LOGPROBS:,}. "
                "Stream it, or lower max_tokens, n or the number of alternatives.",
                "logprobs",
            )

    def whole_choices(self, deltas: Iterable[Delta]) -> list[Delta]:
        by_choice: list[list[Delta]] = [[] for _ in self.requests]
        for delta in deltas:
            by_choice[delta.index].append(delta)
        return [join(choice) for choice in by_choice]

    def usage(self, jobs: Sequence[Job] | None = None) -> Usage:
        """A prompt counts once, however many choices it has."""
        jobs = jobs or self.jobs
        writers = [self.writers[request.id] for job in jobs for request in job.requests]
        return Usage(
            prompt_tokens=sum(len(job.prompt) for job in jobs),
            cached_tokens=sum(self.writers[job.requests[0].id].cached_tokens for job in jobs),
            completion_tokens=sum(writer.tokens for writer in writers),
            reasoning_tokens=sum(writer.reasoning_tokens for writer in writers),
        )
