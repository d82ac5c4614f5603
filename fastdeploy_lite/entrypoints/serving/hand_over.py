"""What a node's role does to an API call. The router's side of this is in docs/deployment.md."""

import secrets
import time
from dataclasses import replace
from typing import Any

import msgspec

from fastdeploy_lite.config import Config
from fastdeploy_lite.job import Job
from fastdeploy_lite.request import Request, ThinkingEnd, Ticket
from fastdeploy_lite.splitwise.tickets import Tickets


class HandOver:
    def __init__(self, config: Config, transfer_port: int) -> None:
        self._role = config.splitwise_role
        self._port = transfer_port
        self._tickets = None if self._role == "mixed" else Tickets(config)

    def passes_on(self, params: dict[str, Any]) -> bool:
        """Whether this node only computes the prompt, for a decode node that will make the reply."""
        return self._role == "prefill" and bool(params.get("do_remote_decode"))

    def apply(self, jobs: list[Job], params: dict[str, Any], host: str) -> tuple[list[Job], dict[str, Any]]:
        """Returns the jobs to run, and fields for the reply. `host` is the address that the call came to."""
        if self._tickets and self.passes_on(params):
            ticket = Ticket(host.removeprefix("::ffff:"), self._port, secrets.token_hex(16))
            onward = {**self._tickets.write(ticket), "arrived_ms": _milliseconds_now()}
            return [_prefill_only(job, ticket) for job in jobs], {"kv_transfer_params": onward}
        if self._tickets and self._role == "decode" and (given := self._tickets.read(params)):
            last, spent = jobs[-1].requests[-1], _seconds_since(params.get("arrived_ms"))
            for job in jobs:
                job.requests[:] = [
                    msgspec.structs.replace(
                        _with_less_time(request, spent), pull=given, ends_lease=request is last
                    )
                    for request in job.requests
                ]
        return jobs, {}


def _milliseconds_now() -> int:
    return time.time_ns() // 10**6


def _seconds_since(milliseconds: object) -> float:
    """It needs no signature: a client that forges it can only shorten its own thinking."""
    now = _milliseconds_now()
    return (now - milliseconds) / 1000 if isinstance(milliseconds, int) and 0 < milliseconds < now else 0


def _with_less_time(request: Request, spent: float) -> Request:
    """A deadline counts from when the call reached the prefill node."""
    rules = request.thinking_rules
    if rules.max_seconds is None:
        return request
    rules = msgspec.structs.replace(rules, max_seconds=rules.max_seconds - spent)
    return msgspec.structs.replace(request, thinking_rules=rules)


def _prefill_only(job: Job, ticket: Ticket) -> Job:
    """The decode node makes every token, so this one's is thrown away and needs no grammar or scores."""
    request = msgspec.structs.replace(
        job.requests[0],
        max_tokens=1,
        lease=ticket.lease,
        logprobs=None,
        prompt_logprobs=None,
        answer_format=None,
        tool_calls=None,
        must_call=False,
        thinking_end=ThinkingEnd.NOT_HERE,
    )
    return replace(job, requests=[request], params=job.params.model_copy(update={"n": 1, "logprobs": None}))
