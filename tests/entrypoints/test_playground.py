"""The playground, in Chromium."""

import json
import os
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.dialects import GREEDY, QUESTION, Sky
from tests.support.server import user, wait_until

CHAT = "**/v1/chat/completions"
MARKUP = "<img src=x onerror=alert(1)> <b>it's</b> $(false) `false`\nEND\n\\"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("needs chromium: run scripts/install_system_packages.sh browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


class Playground:
    def __init__(self, page, url):
        self.page, self.url = page, url
        self.sent, self.steering, self.complaints = [], dict(GREEDY), []
        page.on("pageerror", lambda error: self.complaints.append(error))
        page.on("request", lambda request: request.url.startswith(url) or self.complaints.append(request.url))
        page.on("console", lambda line: "Policy" in line.text and self.complaints.append(line.text))
        page.route(CHAT, self._steer)
        page.goto(url)

    def _steer(self, route):
        """Adds the fields that make the test model think; the reply is still the server's."""
        self.sent.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(self.sent[-1] | self.steering))

    def set(self, values):
        for label, value in values.items():
            self.page.get_by_label(label, exact=True).fill(str(value))

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def start(self, text=QUESTION):
        self.set({"Message": text})
        self.page.keyboard.press("Enter")
        return self.page.locator(".reply").last

    def ask(self, text=QUESTION):
        reply = self.start(text)
        expect(self.button("Send")).to_be_visible()
        return reply


@pytest.fixture
def visit(browser):
    opened = []

    def visit(server, **options):
        opened.append(Playground(browser.new_page(**options), server.url))
        return opened[-1]

    yield visit
    for playground in opened:
        playground.page.close()
        assert not playground.complaints


def test_thinking_is_shown_against_its_budget_and_the_chat_goes_on(visit, server):
    playground = visit(server)
    expect(playground.page.locator("#model")).to_have_text("thinker")
    playground.set({"Max tokens": 24, "Budget": 8})
    reply = playground.ask()
    expected = server.chat(reasoning_max_tokens=8, **GREEDY).choices[0].message
    assert reply.locator(".thoughts").text_content() == expected.reasoning_content
    assert reply.locator(".answer").text_content() == expected.content
    expect(reply.locator(".count")).to_have_text("8 / 8 tokens · budget reached")
    expect(reply.locator("progress")).to_have_js_property("position", 1)
    expect(reply.locator(".figures")).to_have_text(re.compile(r"^24 tokens · [\d.]+ tokens/s · cut off"))
    reply.locator("summary").click()
    expect(reply.locator(".thoughts")).to_be_hidden()

    playground.ask("Why?")
    answer = {"role": "assistant", "content": expected.content}
    assert playground.sent[-1]["messages"] == [*user(QUESTION), answer, *user("Why?")]
    playground.button("New chat").click()
    playground.ask("Hello")
    assert playground.sent[-1]["messages"] == user("Hello")


def test_answer_now_ends_the_thinking_and_stop_ends_the_reply(visit, server):
    playground = visit(server)
    playground.set({"Max tokens": 2000})
    playground.page.get_by_label("No limit").check()
    reply = playground.start()
    playground.button("Answer now").click()
    expect(reply.locator(".count")).to_contain_text("you asked for the answer")
    expect(reply.locator(".answer")).not_to_be_empty()
    playground.button("Stop").click()
    expect(reply.locator(".figures")).to_contain_text("stopped")
    wait_until(lambda: not server.metric("num_requests_running"))


def test_a_schema_is_checked_and_then_binds_the_answer(visit, server):
    playground = visit(server)
    playground.set({"Budget": 8, "JSON schema": "{"})
    playground.ask()
    expect(playground.page.get_by_role("alert")).to_contain_text("The schema is not valid JSON")
    playground.set({"JSON schema": json.dumps(Sky.model_json_schema())})
    Sky.model_validate_json(playground.ask().locator(".answer").text_content())
    assert len(playground.sent) == 1


def test_markup_stays_text_in_the_page_and_in_the_curl_command(visit, server):
    playground = visit(server, permissions=["clipboard-read", "clipboard-write"])
    playground.steering |= {"guided_choice": [MARKUP], "max_tokens": 99}
    playground.set({"Max tokens": 8, "Budget": 0, "Temperature": 0})
    reply = playground.ask(MARKUP)
    assert reply.locator(".answer").text_content() == MARKUP
    assert playground.page.locator(".question").text_content() == MARKUP

    playground.button("Copy as curl").click()
    expect(playground.button("Copied")).to_be_visible()
    command = playground.page.evaluate("navigator.clipboard.readText()")
    printed = subprocess.run(["bash", "-c", command], capture_output=True, env=os.environ | {"no_proxy": "*"})
    expected = server.chat(MARKUP, max_tokens=8, reasoning_max_tokens=0)
    assert (
        json.loads(printed.stdout)["choices"][0]["message"]["content"] == expected.choices[0].message.content
    )
    assert json.loads(printed.stdout)["usage"]["prompt_tokens"] == expected.usage.prompt_tokens


def test_the_policy_allows_only_the_page_s_own_code(server):
    policy = dict(
        rule.split(" ", 1) for rule in server.http.get("/").headers["content-security-policy"].split("; ")
    )
    assert (policy["default-src"], policy["connect-src"]) == ("'none'", "'self'")
    assert re.fullmatch(r"'sha256-\S+'", policy["script-src"])


def test_on_a_phone_a_key_is_asked_for_and_an_image_is_seen(visit, guarded_vision, cat):
    playground = visit(guarded_vision, viewport={"width": 360, "height": 700})
    page, playground.steering = playground.page, {"temperature": 0, "max_tokens": 12}
    page.locator("#files").set_input_files({"name": "cat.png", "mimeType": "image/png", "buffer": cat})
    expect(playground.button("Remove this image")).to_be_visible()
    playground.ask("What animal is this?")
    expect(page.get_by_role("alert")).to_contain_text("needs its API key")

    playground.button("Settings").click()
    playground.set({"API key": "sesame"})
    playground.button("Settings").click()
    playground.button("Send").click()
    expect(page.locator(".answer")).to_contain_text("cat", ignore_case=True)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
