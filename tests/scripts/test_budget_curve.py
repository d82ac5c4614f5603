import json
import subprocess
import sys

import pytest
from PIL import Image
from scipy.stats import binomtest

from evaluation import Problem, Setting, read_problems, wilson_interval
from grading import is_right
from tests.support.models import NEVER_CLOSE
from tests.support.server import ROOT


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        (r"So $\boxed{\$1{,}250.00}$ for 3 days.", "1,250", "3"),
        (r"First \boxed{4}. No: \boxed{\dfrac{3}{4}}", "0.75", "4"),
        (r"\boxed{x = 12 \text{ eggs}}", "12", "0"),
        ("The answer is 18 dollars, after 16 eggs.", "18", "16"),
        ("**Final Answer:**\n\nIn 2 weeks she makes **$70,000**.", "70000", "2"),
        ("**Answer:** 2 + 3 = 5", "5", "2"),
        ("#### Step 1\nShe has 9.\n#### 7", "7", "1"),
        ("#### Step 1\nShe has 9.", "9", "1"),
        ("He runs **540 metres** in 7 days.", "540", "7"),
        ("$30 - $2 = $28.00\n\nSo she pays $28 for 10 gallons.", "28", "10"),
        ("It falls to -$5.", "-5", "5"),
        ("That leaves 10-4", "4", "-4"),
        ("It is 25%.", "25%", "2"),
        ("Lyon is large. The answer is **Paris**.", "paris", "Lyon"),
        ("Let me see.\n(B)", "B", "A"),
    ],
)
def test_the_final_answer_is_found(reply, right, wrong):
    assert is_right(reply, right) and not is_right(reply, wrong)


def test_a_reply_that_was_cut_off_is_not_right_by_its_last_number():
    assert not is_right("So far we have 18", "18", cut_off=True)
    assert is_right(r"\boxed{18}. To check, 3", "18", cut_off=True)


@pytest.mark.parametrize("right", [0, 1, 37, 50])
def test_the_interval_is_wilsons(right):
    assert wilson_interval(right, 50) == pytest.approx(
        tuple(binomtest(right, 50).proportion_ci(method="wilson")), abs=1e-6
    )


def test_only_the_fields_that_are_set_are_sent():
    def thinking_fields(budget, wrap_up):
        request = Setting("m", budget, wrap_up, 9, 0, "", "{}").request(Problem("?", "1"))
        return {name: value for name, value in request.items() if name.startswith("reasoning")}

    assert thinking_fields(None, None) == {}
    assert thinking_fields(0, "So.") == {"reasoning_max_tokens": 0, "reasoning_wrap_up": "So."}


def test_a_bad_line_is_named(tmp_path):
    (tmp_path / "q").write_text('{"question": "a", "answer": 1}\n{"question": "b"}')
    with pytest.raises(SystemExit, match=r'line 2: .*"answer"'):
        read_problems(tmp_path / "q")


def test_a_run_resumes_and_takes_more_budgets(server, tmp_path):
    (tmp_path / "q.jsonl").write_bytes(
        b'\xef\xbb\xbf{"question": "2 + 2?", "answer": "2 and 2\\n#### 4"}\r\n\r\n'
        b'{"question": "2 + 3?", "answer": 5}\r\n{"question": "Not asked", "answer": 4}'
    )
    extra = json.dumps({"guided_choice": ["4"], "logit_bias": NEVER_CLOSE})
    command = [sys.executable, ROOT / "scripts/budget_curve.py", "q.jsonl", "--url", server.url, "--limit=2"]
    command += ["--max-tokens=20", "--extra", extra, "--budgets"]
    subprocess.run([*command, "3"], cwd=tmp_path, check=True)
    results = tmp_path / "budget_curve.jsonl"
    kept = results.read_text()
    results.write_text(kept + '{"setting": {"mo')

    report = subprocess.check_output([*command, "0", "3", "default", "-1"], cwd=tmp_path, text=True)
    added = [json.loads(line)["setting"]["budget"] for line in results.read_text().splitlines()[3:]]
    assert results.read_text().startswith(kept) and sorted(added, key=str) == [-1, -1, 0, 0, None, None]
    rows = [line.strip("| ").split(" | ") for line in report.splitlines() if line.startswith("|")][2:]
    assert [row[0] for row in rows] == ["0", "3", "default", "-1"]
    assert rows[1][1:5] == ["2", "50% (9% to 91%)", "100%", "0%"] and rows[1][6::2] == ["3", "budget 2"]
    assert rows[3][2:6] == ["0% (0% to 66%)", "0%", "100%", "20"]
    assert Image.open(tmp_path / "budget_curve.png").format == "PNG"
