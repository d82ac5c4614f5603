"""Measures accuracy, tokens and latency at each thinking budget, on your own questions.

    budget_curve.py questions.jsonl --url http://127.0.0.1:8000 --budgets 0 64 256 default -1

Each line of the file is {"question": ..., "answer": ...}. If the answer has "####", what follows it counts.
Replies are appended to --results, so a run resumes where it stopped, and the table and the plot show every
setting in that file. The key comes from OPENAI_API_KEY. The plot needs matplotlib.
"""

import argparse
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from evaluation import Point, Results, Setting, gather, positive, run_script, shared_options, table

# At these budgets no closer is forced, so one run serves every wrap-up sentence.
NEVER_WRAPPED = (0, -1)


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
            label = _shown(point.setting.budget)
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


def parse_options() -> argparse.Namespace:
    parser = shared_options(__doc__, "budget_curve.jsonl")
    add = parser.add_argument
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
    add("--plot", type=Path, help="default: the name of --results, with .png")
    return parser.parse_args()


def main() -> None:
    options = parse_options()

    def settings_for(model: str) -> Iterator[Setting]:
        shared = options.max_tokens, options.seed, options.instruction, options.extra
        for sentence in options.wrap_ups:
            for count in options.budgets:
                yield Setting(
                    model, count, options.wrap_ups[0] if count in NEVER_WRAPPED else sentence, *shared
                )

    named = curves(gather(options, settings_for))
    for name, points in named.items():
        rows = [{"budget": _shown(point.setting.budget), **point.row()} for point in points]
        print(f"{name}\n\n{table(rows)}\n")
    if not find_spec("matplotlib"):
        raise SystemExit("The plot needs matplotlib. Install it, and run this again with --report-only.")
    path = options.plot or options.results.with_suffix(".png")
    plot(named, path)
    print(f"The plot is in {path}")


if __name__ == "__main__":
    run_script(main)
