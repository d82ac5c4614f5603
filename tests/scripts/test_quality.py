import json
import subprocess
import sys

import pytest

from grading import calls_are_right
from tests.support.dialects import CHAT_TOOLS, EAGER
from tests.support.server import ROOT, user

TRIP = {
    "name": "trip",
    "arguments": {"to": ["New York", "NYC"], "days": [3, ""], "via": [[{"stop": ["Rome"]}], ""]},
}


def calls(*arguments, name="trip"):
    return [{"name": name, "arguments": json.dumps(each)} for each in arguments]


@pytest.mark.parametrize(
    ("given", "right"),
    [
        (calls({"to": "new york."}), True),
        (calls({"to": "NYC", "days": 3.0, "via": [{"stop": "rome"}]}), True),
        (calls({"days": 3}), False),
        (calls({"to": "NYC", "days": "3"}), False),
        (calls({"to": "NYC", "via": [{"stop": "Oslo"}]}), False),
        (calls({"to": "NYC", "seat": 1}), False),
        (calls({"to": "NYC"}, name="fly"), False),
        (calls({"to": "NYC"}, {"to": "NYC"}), False),
        ([{"name": "trip", "arguments": '{"to": "NYC"'}], False),
        ([], False),
    ],
)
def test_a_call_is_right_if_each_argument_is_an_accepted_one(given, right):
    assert calls_are_right(given, [TRIP]) == right


def test_calls_are_paired_in_any_order_and_each_only_once():
    expected = [{"name": "trip", "arguments": {"to": each}} for each in (["a", "b"], ["a"])]
    assert calls_are_right(calls({"to": "a"}, {"to": "b"}), expected)
    assert not calls_are_right(calls({"to": "b"}, {"to": "b"}), expected)


def test_the_table_has_a_row_for_each_limit_and_mode(server, tmp_path):
    problems = [
        {
            "messages": user("Weather?"),
            "tools": CHAT_TOOLS,
            "calls": [{"name": "weather", "arguments": {"city": each}}],
        }
        for each in (["Oslo", "Lima"], ["Rome"])
    ]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, problems)))
    extra = json.dumps(EAGER | {"parallel_tool_calls": False, "chat_template_kwargs": {"unused": 1}})
    command = [sys.executable, ROOT / "scripts/quality.py", "q.jsonl", "--url", server.url, "--extra", extra]
    command += ["--max-tokens", "10", "40", "--thinking", "off", "on"]
    report = subprocess.check_output(command, cwd=tmp_path, text=True)
    rows = [line.strip("| ").split(" | ") for line in report.splitlines()][2:]
    assert [(*row[1:3], row[4].split()[0], row[8]) for row in rows] == [
        ("10", "off", "0%", "0"),
        ("10", "on", "0%", "5"),
        ("40", "off", "50%", "0"),
        ("40", "on", "0%", "32"),
    ]
