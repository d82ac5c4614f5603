"""How the playground's answers become HTML."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from fastdeploy_lite.entrypoints.playground import markup
from fastdeploy_lite.entrypoints.playground.markup import to_html
from fastdeploy_lite.entrypoints.playground.routes import MAX_BODY_BYTES, MAX_OPEN_CALLS
from tests.support.server import Server, has_ended, wait_until

RENDER = "/playground/render"
X = "<math><mi>x</mi></math>"
SLOW = "![" * 60_000  # it would take many seconds


@pytest.mark.parametrize("text", ["$x$", "$ x $", r"\(x\)", r"\( x \)"])
def test_a_formula_within_a_line(text):
    assert to_html(f"For $5, **{text}** is ({text}).") == f"<p>For $5, <strong>{X}</strong> is ({X}).</p>\n"


@pytest.mark.parametrize("marks", [("$$", "$$"), (r"\[", r"\]")])
@pytest.mark.parametrize(
    "layout",
    [
        "{}a-b{}",
        "So {} a-b {}.",
        "So:\n{}\na\n- b\n{}\nDone",
        "1. So:\n   {}\n   a\n   - b\n   {}",
        "> {}\n> a-b\n> {}",
    ],
)
def test_a_displayed_formula(layout, marks):
    html = to_html(layout.format(*marks))
    assert '<math display="block"><mi>a</mi><mo>\N{MINUS SIGN}</mo><mi>b</mi></math>' in html


@pytest.mark.parametrize(
    "text",
    [
        "$5 and $10",
        "$5-$10",
        "$5,$10",
        "5$ or 10$",
        "5 $ or 10 $",
        "$ 5 or $ 10",
        "$HOME/$USER",
        "$$ or $$$",
        "$x",
    ],
)
def test_prices_and_variables_stay_text(text):
    assert "<math" not in to_html(f"It is {text} now")


def test_code_and_escaped_dollars_are_not_formulas():
    assert to_html(r"$5 `$x$` \$x\$") == "<p>$5 <code>$x$</code> $x$</p>\n"
    assert to_html("```\n$$\nx\n$$\n```") == "<pre><code>$$\nx\n$$\n</code></pre>\n"


@pytest.mark.parametrize(
    ("latex", "part"),
    [
        (r"50% + x", "<mi>x</mi>"),
        (r"a \\[2pt] b", "<mtr><mtd><mi>b</mi></mtd></mtr>"),
        (r"a &= b \\ &= c", "<mi>c</mi></mtd></mtr>"),
        (r"x \tag{1}", "<mtext>1</mtext>"),
        (r"√2", "<mn>2</mn>"),
        (r"\unknown<b>", r"<code>$$\unknown&lt;b&gt;$$</code>"),
    ],
)
def test_loose_latex_loses_nothing(latex, part):
    assert part in to_html(f"$${latex}$$")


@pytest.mark.parametrize(
    ("text", "absent"),
    [
        ("<script>alert(1)</script> <b>a</b>", "<b>"),
        (r"$\text{<b>a</b>}$", "<b>"),
        ("![a](https://example.com/a.png)", "<img"),
        ("[a](javascript:alert(1)) [b](data:image/png;base64,AA) [c](/v1/models) [d](tel:1)", "href"),
        (r"$\color{red}{x}$", "style="),
        ("```listing\na\n```", "class="),
        (r"$$\begin{align}a\label{send}\end{align}$$", "id="),
    ],
)
def test_an_answer_cannot_bring_markup_of_its_own(text, absent):
    assert absent not in to_html(text)


def test_what_a_library_lets_through_is_sanitized(monkeypatch):
    monkeypatch.setattr(markup._markdown, "render", str)
    given = '<p style="top:0" onclick="f()">a<img src="a.png"><script>f()</script><style>*{}</style></p>'
    assert to_html(given) == "<p>a</p>"


def test_a_link_opens_apart_from_the_chat():
    link = '<a href="https://example.com" target="_blank" rel="noopener noreferrer">a</a>'
    assert link in to_html("[a](https://example.com)")


@pytest.mark.parametrize(
    ("body", "status"),
    [("{", 400), ('{"text": 1}', 400), (b'{"text": "\xff"}', 400), ("1" * (MAX_BODY_BYTES + 1), 413)],
    ids=["not JSON", "not text", "not UTF-8", "too long"],
)
def test_a_bad_body_is_refused(server, body, status):
    headers = {"content-type": "application/json"}
    assert server.http.post(RENDER, content=body, headers=headers).status_code == status


def test_a_slow_text_is_given_up_and_holds_up_nothing(server):
    waits = []
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(server.http.post, RENDER, json={"text": SLOW})
        while not slow.done():
            began = time.monotonic()
            server.http.get("/health")
            waits.append(time.monotonic() - began)
    assert slow.result().status_code == 422
    assert max(waits) < sum(waits) / 2
    assert X in server.http.post(RENDER, json={"text": "$x$"}).json()["html"]


def test_rendering_needs_the_key_has_its_own_limit_and_ends_with_the_server(plain_model):
    with Server(plain_model, "--api-key", "none", "--max-concurrency", 1, "--max-model-len", 256) as server:

        def status():
            return server.http.post(RENDER, json={"text": "a"}, headers={"x-api-key": "none"}).status_code

        assert server.http.post(RENDER, json={"text": "a"}).status_code == 401
        head = ["Host: localhost", "x-api-key: none", "Content-Type: application/json", "Content-Length: 9"]
        with ExitStack() as links:
            for _ in range(2 * MAX_OPEN_CALLS):  # each with a body that never comes
                link = links.enter_context(server.connect())
                link.sendall("\r\n".join([f"POST {RENDER} HTTP/1.1", *head, "", ""]).encode())
                last = status()
            assert last == 429
            assert server.chat(max_tokens=1).choices
        wait_until(lambda: status() == 200)
        children = psutil.Process(server.process.pid).children()
        (renderer,) = [child for child in children if "playground.renderer" in child.cmdline()[-1]]
    wait_until(lambda: has_ended(renderer))
