"""Measures accuracy, tokens and latency at each thinking budget, on your own questions.

    budget_curve.py questions.jsonl --url http://127.0.0.1:8000 --budgets 0 64 256 default -1

Each line of the file is {"question": ..., "answer": ...}. If the answer has "####", what follows it counts.
Replies are appended to --results, so a run resumes where it stopped, and the table and the plot show every
setting in that file. The key comes from OPENAI_API_KEY. The plot needs matplotlib.
"""

import argparse
import json
import math
import os
import re
import statistics
import sys
import textwrap
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import httpx
from tqdm import tqdm

Json = dict[str, Any]

Z_95 = 1.959964
# At these budgets no closer is forced, so one run serves every wrap-up sentence.
NEVER_WRAPPED = (0, -1)
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:/[1-9]\d*(?![\d.]\d))?")
BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
STATED = re.compile(r"(?i)(?:\banswer\b[*\s]*(?:is\b|:|=)|final answer\b|^####(?= *\S+$))[*:\s]*(.+)", re.M)
BOLD = re.compile(r"\*\*(.+?)\*\*")


@dataclass(frozen=True)
class Problem:
    question: str
    expected: str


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
            "messages": [{"role": "user", "content": f"{problem.question}\n\n{self.instruction}".strip()}],
            "max_tokens": self.max_tokens,
            "seed": self.seed,
            "reasoning_max_tokens": self.budget,
            "reasoning_wrap_up": self.wrap_up,
            **json.loads(self.extra),
        }
        return {name: value for name, value in fields.items() if value is not None}

    @property
    def budget_name(self) -> str:
        return "default" if self.budget is None else str(self.budget)


Results = dict[Setting, dict[Problem, Json]]


def _plain(text: str) -> str:
    """Without the ways in which LaTeX and people dress up a number."""
    text = re.sub(r"\\[dt]?frac\s*\{(\d+)\}\s*\{(\d+)\}", r"\1/\2", text.replace("\N{MINUS SIGN}", "-"))
    text = re.sub(r"(?<=\d)(?:,\\!|,|\{,\}|\\,)(?=\d{3}(?!\d))", "", text)
    return re.sub(r"\\[a-z]+|[\\$€£*{}`]", "", text).strip()


def _words(text: str) -> str:
    return " ".join(_plain(text).casefold().split()).strip(" .!\"'()")


def final_answer(text: str, *, numeric: bool, cut_off: bool = False) -> str | None:
    """What a reply gives as its answer. One that was cut off counts only if it stated an answer outright."""
    last_line = text.strip().rpartition("\n")[2]
    stated = [*reversed(BOXED.findall(text)), *reversed(STATED.findall(text))]
    if not numeric:
        return next(filter(None, map(_words, stated if cut_off else [*stated, last_line])), None)
    for phrase in stated if cut_off else [*stated, *reversed(BOLD.findall(last_line))]:
        emphasised = [each for each in BOLD.findall(phrase) if NUMBER.search(each)]
        if found := NUMBER.search(_plain((emphasised or [phrase])[-1].rpartition("=")[2])):
            return found[0]
    return None if cut_off else next(reversed(NUMBER.findall(_plain(text))), None)


def _value(number: str) -> Fraction:
    top, _, bottom = number.partition("/")
    return Fraction(top) / Fraction(bottom or 1)


def is_right(text: str, expected: str, *, cut_off: bool = False) -> bool:
    number = NUMBER.fullmatch(_plain(expected).rstrip("%."))
    given = final_answer(text, numeric=bool(number), cut_off=cut_off)
    return given is not None and (_value(given) == _value(number[0]) if number else given == _words(expected))


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    centre = right + Z_95**2 / 2
    spread = Z_95 * math.sqrt(right * (total - right) / total + Z_95**2 / 4)
    return max(centre - spread, 0) / (total + Z_95**2), min((centre + spread) / (total + Z_95**2), 1)


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    return ((number, line) for number, line in enumerate(path.read_bytes().splitlines(), 1) if line.strip())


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
            case _:
                raise SystemExit(f'{path}, line {number}: it needs a "question" and an "answer".')
    if not problems:
        raise SystemExit(f"{path} has no questions.")
    return list(dict.fromkeys(problems))


def read_results(path: Path, problems: Sequence[Problem]) -> Results:
    results: Results = defaultdict(dict)
    wanted = set(problems)
    for number, line in _lines(path) if path.exists() else ():
        try:
            record = json.loads(line)
            if (problem := Problem(record["question"], record["expected"])) in wanted:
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


@dataclass(frozen=True)
class Point:
    setting: Setting
    records: list[Json]

    @property
    def accuracy(self) -> tuple[float, float, float]:
        """With the ends of its 95% interval."""
        right = sum(
            is_right(each["answer"], each["expected"], cut_off=each["finish_reason"] == "length")
            for each in self.records
        )
        return right / len(self.records), *wilson_interval(right, len(self.records))

    @property
    def tokens(self) -> float:
        return statistics.fmean(each["usage"]["completion_tokens"] for each in self.records)

    def row(self) -> dict[str, str]:
        records = self.records
        details = [each["usage"].get("completion_tokens_details") or {} for each in records]
        thought = [each["reasoning_tokens"] for each in details if each.get("reasoning_tokens") is not None]
        ends = Counter(filter(None, (each["reasoning_end_reason"] for each in records)))
        return {
            "budget": self.setting.budget_name,
            "replies": str(len(records)),
            "right (95% interval)": "{:.0%} ({:.0%} to {:.0%})".format(*self.accuracy),
            "with an answer": f"{statistics.fmean(bool(each['answer'].strip()) for each in records):.0%}",
            "cut off": f"{statistics.fmean(each['finish_reason'] == 'length' for each in records):.0%}",
            "mean tokens": f"{self.tokens:.0f}",
            "of them thinking": f"{statistics.fmean(thought):.0f}" if thought else "not reported",
            "median seconds": f"{statistics.median(each['seconds'] for each in records):.1f}",
            "thinking ended by": ", ".join(f"{reason} {count}" for reason, count in ends.most_common()),
        }


def _shown(value: object) -> str:
    return "default" if value is None else "none" if value == "" else repr(value)


def curves(results: Results) -> dict[str, list[Point]]:
    """One for each group of settings that differ only in budget, named for what sets it apart."""
    groups: dict[Setting, list[Point]] = defaultdict(list)
    for setting in sorted(results, key=lambda each: (each.budget == -1, each.budget is None, each.budget)):
        groups[replace(setting, budget=None)].append(Point(setting, list(results[setting].values())))
    described = [asdict(group) for group in groups]
    varied = [name for name in described[0] if len({each[name] for each in described}) > 1] or ["model"]
    names = [", ".join(f"{name}: {_shown(each[name])}" for name in varied) for each in described]
    return dict(zip(names, groups.values(), strict=True))


def table(points: Sequence[Point]) -> str:
    rows = [point.row() for point in points]
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(named: dict[str, list[Point]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for index, (name, points) in enumerate(named.items()):
        offset = (-14, 7) if index % 2 else (6, -13)  # curves often nearly coincide
        points = sorted(points, key=lambda point: point.tokens)
        tokens = [point.tokens for point in points]
        shares, lows, highs = zip(*(point.accuracy for point in points), strict=True)
        (line,) = axes.plot(tokens, shares, marker="o", label=textwrap.fill(name, 95).replace("$", r"\$"))
        axes.vlines(tokens, lows, highs, color=line.get_color(), alpha=0.35)
        for point, place in zip(points, zip(tokens, shares, strict=True), strict=True):
            label = point.setting.budget_name
            axes.annotate(label, place, offset, textcoords="offset points", color=line.get_color())
    axes.set(xlabel="Mean tokens in a reply, thinking and answer", ylabel="Right, with 95% interval")
    axes.set(title="Accuracy at each thinking budget", xlim=(0, 1.08 * axes.get_xlim()[1]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    figure.legend(loc="outside lower center", frameon=False)
    figure.savefig(path, dpi=130)


def wrap_up(text: str) -> str | None:
    return {"none": "", "default": None}.get(text, text)


def budget(text: str) -> int | None:
    if text != "default" and int(text) < -1:
        raise ValueError
    return None if text == "default" else int(text)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def json_object(text: str) -> str:
    return json.dumps({**json.loads(text)}, sort_keys=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("questions", type=Path)
    add("--url", default="http://127.0.0.1:8000")
    add("--model", help="default: the first that the server lists")
    add("--budgets", nargs="+", type=budget, default=[0, 64, 128, 256, 512], help="counts, -1 or default")
    add(
        "--wrap-ups",
        nargs="+",
        type=wrap_up,
        default=[None],
        metavar="SENTENCE",
        help="one curve each; or none, or default",
    )
    add("--max-tokens", type=positive, default=1024)
    add("--instruction", default="", help=r"put after each question, such as 'Put the answer in \boxed{}.'")
    add("--extra", type=json_object, default="{}", help="more request fields, as a JSON object")
    add("--seed", type=int, default=0)
    add("--limit", type=positive, help="use only the first questions")
    add("--concurrency", type=positive, default=16, help="requests at once; latency is measured at this load")
    add("--results", type=Path, default=Path("budget_curve.jsonl"))
    add("--plot", type=Path, help="default: the name of --results, with .png")
    add("--report-only", action="store_true", help="ask nothing; show what --results has so far")
    return parser.parse_args()


def ask_what_is_missing(options: argparse.Namespace, problems: list[Problem]) -> None:
    key = os.getenv("OPENAI_API_KEY")
    with httpx.Client(
        base_url=options.url.rstrip("/").removesuffix("/v1") + "/v1",
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=httpx.Timeout(None, connect=30),
        limits=httpx.Limits(max_connections=None),
    ) as client:
        model = options.model or _body(client.get("models"))["data"][0]["id"]
        shared = options.max_tokens, options.seed, options.instruction, options.extra
        settings = dict.fromkeys(
            Setting(model, count, options.wrap_ups[0] if count in NEVER_WRAPPED else sentence, *shared)
            for sentence in options.wrap_ups
            for count in options.budgets
        )
        done = read_results(options.results, problems)
        # Question by question, so that a run that is stopped early has compared the settings fairly.
        work = [(each, problem) for problem in problems for each in settings]
        missing = [(each, problem) for each, problem in work if problem not in done.get(each, ())]
        run(client, missing, options.results, options.concurrency)


def main() -> None:
    options = parse_options()
    problems = read_problems(options.questions)[: options.limit]
    if not options.report_only:
        ask_what_is_missing(options, problems)
    if not (results := read_results(options.results, problems)):
        raise SystemExit(f"{options.results} has no replies to these questions.")
    named = curves(results)
    for name, points in named.items():
        print(f"{name}\n\n{table(points)}\n")
    if not find_spec("matplotlib"):
        raise SystemExit("The plot needs matplotlib. Install it, and run this again with --report-only.")
    path = options.plot or options.results.with_suffix(".png")
    plot(named, path)
    print(f"The plot is in {path}")


if __name__ == "__main__":
    try:
        main()
    except httpx.HTTPError as error:
        sys.exit(f"{error.request.url} failed: {error}. Run this again to resume.")
    except OSError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("Stopped. Run this again to resume.", file=sys.stderr)
        os._exit(130)  # without waiting for the replies that are under way
