"""Asks a server a file of problems, and keeps the replies. budget_curve.py and quality.py report on them."""

import argparse
import json
import math
import os
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import httpx
from tqdm import tqdm

from grading import calls_are_right, is_right

Json = dict[str, Any]

Z_95 = 1.959964


@dataclass(frozen=True)
class Problem:
    """With tools, each field is JSON: the messages, the right calls and the tools."""

    question: str
    expected: str
    tools: str | None = None

    def request(self, instruction: str) -> Json:
        messages = json.loads(self.question) if self.tools else [{"role": "user", "content": self.question}]
        if instruction:
            messages[-1]["content"] += f"\n\n{instruction}"
        return {"messages": messages, "tools": self.tools and json.loads(self.tools)}


@dataclass(frozen=True)
class Setting:
    model: str
    budget: int | None  # None: the server's default
    wrap_up: str | None  # likewise
    max_tokens: int
    seed: int
    instruction: str
    extra: str  # JSON

    def request(self, problem: Problem) -> Json:
        fields = {
            "model": self.model,
            **problem.request(self.instruction),
            "max_tokens": self.max_tokens,
            "seed": self.seed,
            "reasoning_max_tokens": self.budget,
            "reasoning_wrap_up": self.wrap_up,
            **json.loads(self.extra),
        }
        return {name: value for name, value in fields.items() if value is not None}


Results = dict[Setting, dict[Problem, Json]]


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    centre = right + Z_95**2 / 2
    spread = Z_95 * math.sqrt(right * (total - right) / total + Z_95**2 / 4)
    return max(centre - spread, 0) / (total + Z_95**2), min((centre + spread) / (total + Z_95**2), 1)


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    return ((number, line) for number, line in enumerate(path.read_bytes().splitlines(), 1) if line.strip())


def _is_expected_call(call: Any) -> bool:
    match call:
        case {"name": str(), "arguments": dict(arguments)}:
            return all(isinstance(values, list) for values in arguments.values())
    return False


def read_problems(path: Path) -> list[Problem]:
    problems = []
    for number, line in _lines(path):
        try:
            record = json.loads(line)
        except ValueError as error:
            raise SystemExit(f"{path}, line {number}: not one JSON value in UTF-8 ({error}).") from None
        match record:
            case {"question": str(question), "answer": str() | int() | float() as answer}:
                problems.append(Problem(question, str(answer).rpartition("####")[2].strip()))
            case {"messages": [*_, {"content": str()}], "tools": [_, *_], "calls": list(calls)} if all(
                map(_is_expected_call, calls)
            ):
                problems.append(
                    Problem(*(json.dumps(record[name]) for name in ("messages", "calls", "tools")))
                )
            case _:
                raise SystemExit(
                    f'{path}, line {number}: it needs a "question" and an "answer", or "messages", "tools" '
                    'and "calls", each with a "name" and "arguments" that list their accepted values.'
                )
    if not problems:
        raise SystemExit(f"{path} has no questions.")
    return list(dict.fromkeys(problems))


def read_results(path: Path, problems: Sequence[Problem]) -> Results:
    results: Results = defaultdict(dict)
    wanted = set(problems)
    for number, line in _lines(path) if path.exists() else ():
        try:
            record = json.loads(line)
            if (problem := Problem(record["question"], record["expected"], record.get("tools"))) in wanted:
                results[Setting(**record["setting"])][problem] = record
        except ValueError:
            print(f"{path}, line {number}: skipped, since it was cut short.", file=sys.stderr)
        except (KeyError, TypeError):
            raise SystemExit(f"{path}, line {number}: not a result. Choose another --results.") from None
    return dict(results)


def _body(response: httpx.Response) -> Any:
    if not response.is_success:
        raise SystemExit(f"{response.url} answered {response.status_code}: {response.text[:500]}")
    return response.json()


def ask(client: httpx.Client, setting: Setting, problem: Problem) -> Json:
    started = time.perf_counter()
    reply = _body(client.post("chat/completions", json=setting.request(problem)))
    choice = reply["choices"][0]
    message = choice["message"]
    return {
        "setting": asdict(setting),
        **asdict(problem),
        "usage": reply["usage"],
        "reasoning_end_reason": choice.get("reasoning_end_reason"),
        "finish_reason": choice["finish_reason"],
        "seconds": round(time.perf_counter() - started, 3),
        "thinking": message.get("reasoning_content") or message.get("reasoning"),
        "answer": message.get("content") or "",
        "calls": [call["function"] for call in message.get("tool_calls") or ()],
    }


def run(client: httpx.Client, work: list[tuple[Setting, Problem]], path: Path, concurrency: int) -> None:
    threads = ThreadPoolExecutor(concurrency)
    torn = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
    try:
        with path.open("a", encoding="utf-8") as results:
            results.write("\n" * torn)
            replies = as_completed([threads.submit(ask, client, *each) for each in work])
            for reply in tqdm(replies, total=len(work), unit="reply", smoothing=0):
                print(json.dumps(reply.result()), file=results, flush=True)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _is_right(record: Json) -> bool:
    if record.get("tools"):
        return calls_are_right(record["calls"], json.loads(record["expected"]))
    return is_right(record["answer"], record["expected"], cut_off=record["finish_reason"] == "length")


@dataclass(frozen=True)
class Point:
    setting: Setting
    records: list[Json]

    @property
    def accuracy(self) -> tuple[float, float, float]:
        """With the ends of its 95% interval."""
        right = sum(map(_is_right, self.records))
        return right / len(self.records), *wilson_interval(right, len(self.records))

    @property
    def tokens(self) -> float:
        return statistics.fmean(each["usage"]["completion_tokens"] for each in self.records)

    def row(self) -> dict[str, str]:
        records = self.records
        details = [each["usage"].get("completion_tokens_details") or {} for each in records]
        thought = [each["reasoning_tokens"] for each in details if each.get("reasoning_tokens") is not None]
        answered = [bool(each["answer"].strip() or each.get("calls")) for each in records]
        ends = Counter(filter(None, (each["reasoning_end_reason"] for each in records)))
        return {
            "replies": str(len(records)),
            "right (95% interval)": "{:.0%} ({:.0%} to {:.0%})".format(*self.accuracy),
            "with an answer": f"{statistics.fmean(answered):.0%}",
            "cut off": f"{statistics.fmean(each['finish_reason'] == 'length' for each in records):.0%}",
            "mean tokens": f"{self.tokens:.0f}",
            "of them thinking": f"{statistics.fmean(thought):.0f}" if thought else "not reported",
            "median seconds": f"{statistics.median(each['seconds'] for each in records):.1f}",
            "thinking ended by": ", ".join(f"{reason} {count}" for reason, count in ends.most_common()),
        }


def table(rows: Sequence[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def json_object(text: str) -> str:
    return json.dumps({**json.loads(text)}, sort_keys=True)


def shared_options(description: str, results: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("questions", type=Path)
    add("--url", default="http://127.0.0.1:8000")
    add("--model", help="default: the first that the server lists")
    add("--instruction", default="", help=r"put after each question, such as 'Put the answer in \boxed{}.'")
    add("--extra", type=json_object, default="{}", help="more request fields, as a JSON object")
    add("--seed", type=int, default=0)
    add("--limit", type=positive, help="use only the first questions")
    add("--concurrency", type=positive, default=16, help="requests at once; latency is measured at this load")
    add("--results", type=Path, default=Path(results))
    add("--report-only", action="store_true", help="ask nothing; show what --results has so far")
    return parser


def _ask_what_is_missing(
    options: argparse.Namespace, problems: list[Problem], settings_for: Callable[[str], Iterable[Setting]]
) -> None:
    key = os.getenv("OPENAI_API_KEY")
    with httpx.Client(
        base_url=options.url.rstrip("/").removesuffix("/v1") + "/v1",
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=httpx.Timeout(None, connect=30),
        limits=httpx.Limits(max_connections=None),
    ) as client:
        model = options.model or _body(client.get("models"))["data"][0]["id"]
        settings = dict.fromkeys(settings_for(model))
        done = read_results(options.results, problems)
        # Question by question, so that a run that is stopped early has compared the settings fairly.
        work = [(each, problem) for problem in problems for each in settings]
        missing = [(each, problem) for each, problem in work if problem not in done.get(each, ())]
        run(client, missing, options.results, options.concurrency)


def gather(options: argparse.Namespace, settings_for: Callable[[str], Iterable[Setting]]) -> Results:
    """All that --results has on these questions, once the settings for the server's model have been asked."""
    problems = read_problems(options.questions)[: options.limit]
    if not options.report_only:
        _ask_what_is_missing(options, problems, settings_for)
    if not (results := read_results(options.results, problems)):
        raise SystemExit(f"{options.results} has no replies to these questions.")
    return results


def run_script(main: Callable[[], None]) -> None:
    try:
        main()
    except httpx.HTTPError as error:
        sys.exit(f"{error.request.url} failed: {error}. Run this again to resume.")
    except OSError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("Stopped. Run this again to resume.", file=sys.stderr)
        os._exit(130)  # without waiting for the replies that are under way
