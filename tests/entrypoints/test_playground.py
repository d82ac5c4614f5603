"""The playground, in Chromium."""

import base64
import io
import json
import os
import re
import shutil
import subprocess

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support.dialects import GREEDY, QUESTION, Sky
from tests.support.server import Server, user, wait_until

CHAT = "**/v1/chat/completions"
RENDER = "**/playground/render"
MARKUP = "<img src=x onerror=alert(1)> <b>it's</b> $(false) `false`\nEND\n\\"
CODE = 'if a < b:\n    print("$x$")'
RICH = rf"""## Roots

For $5 and $10, \(x = \frac{{1}}{{2}}\):
\[\begin{{aligned}} a + b &= 1 \\ c &= \boxed{{2}} \end{{aligned}}\]

```python
{CODE}
```

| a | b |
|---|--:|
| ![far](https://example.com/a.png) | 2 |"""
PHONE = {"width": 360, "height": 700}
GAP = "box => box.scrollHeight - box.scrollTop - box.clientHeight"
TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"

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
        self.wait()
        return reply

    def wait(self):
        expect(self.button("Send")).to_be_visible()
        expect(self.page.locator("[aria-busy=true]")).to_have_count(0)

    def dictate(self, answer):
        self.steering = {"guided_choice": [answer], "schema_in_prompt": False, "reasoning_max_tokens": 0}

    def hold(self):
        """Requests wait in the list that this returns, as on a slow network."""
        held = []
        self.page.route(CHAT, lambda route: held.append(route), times=1)
        return held

    def attach(self, data, name="cat.png"):
        self.page.locator("#files").set_input_files({"name": name, "mimeType": "image/png", "buffer": data})

    def copied(self, name):
        self.button(name).last.click()
        expect(self.button("Copied")).to_be_visible()
        expect(self.button("Copied")).to_have_count(0)
        return self.page.evaluate("navigator.clipboard.readText()")


@pytest.fixture
def visit(browser):
    opened = []

    def visit(server, **options):
        page = browser.new_page(permissions=["clipboard-read", "clipboard-write"], **options)
        opened.append(Playground(page, server.url))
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
    assert playground.copied("Copy") == expected.content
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
    playground = visit(server)
    playground.steering |= {"guided_choice": [MARKUP], "max_tokens": 99}
    playground.set({"Max tokens": 8, "Budget": 0, "Temperature": 0})
    reply = playground.ask(MARKUP)
    assert reply.locator(".answer.rendered").text_content() == MARKUP.replace("`", "")
    assert playground.page.locator(".question").text_content() == MARKUP

    command = playground.copied("Copy as curl")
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
    assert re.fullmatch(r"'sha256-\S+'", policy["style-src"])
    assert (policy["img-src"], policy["trusted-types"]) == ("data:", "rendered")


def test_on_a_phone_a_key_is_asked_for_and_an_image_is_seen(visit, guarded_vision, cat):
    playground = visit(guarded_vision, viewport=PHONE)
    page, playground.steering = playground.page, {"temperature": 0, "max_tokens": 12}
    playground.attach(cat)
    expect(playground.button("Remove this image")).to_be_visible()
    playground.ask("What animal is this?")
    expect(page.get_by_role("alert")).to_contain_text("needs its API key")

    def retry_with(key):
        playground.button("Settings").click()
        playground.set({"API key": key})
        playground.button("Settings").click()
        playground.button("Retry").click()

    retry_with("barley")
    expect(page.get_by_role("alert")).to_contain_text("That API key is wrong")
    retry_with("sesame")
    expect(page.locator(".answer.rendered")).to_contain_text("cat", ignore_case=True)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_markdown_and_latex_are_rendered_and_can_be_copied(visit, server):
    playground = visit(server, viewport=PHONE)
    playground.dictate(RICH)
    answer = playground.ask().locator(".answer")
    expect(answer.get_by_role("heading")).to_have_text("Roots")
    expect(answer).to_contain_text("For $5 and $10,")
    above, below = (part.bounding_box() for part in answer.locator("mfrac mn").all())
    assert above["y"] < below["y"]
    first, second = (part.bounding_box() for part in answer.locator("mtd:first-child > mi:last-child").all())
    assert first["x"] + first["width"] == pytest.approx(second["x"] + second["width"], abs=1)
    expect(answer.locator("menclose")).to_have_css("border-top-style", "solid")
    expect(answer.get_by_role("cell", name="2")).to_have_css("text-align", "right")
    assert playground.copied("Copy code") == CODE
    assert playground.copied("Copy") == RICH


def test_copy_works_where_the_browser_lends_no_clipboard(visit, server):
    playground = visit(server)
    playground.dictate("**Blue**")
    playground.ask()
    playground.page.evaluate("() => { navigator.clipboard.writeText = () => Promise.reject() }")
    assert playground.copied("Copy") == "**Blue**"


def test_an_answer_is_rendered_as_it_grows_and_keeps_its_selection(visit, server):
    playground = visit(server)
    playground.dictate("# Title\n\n" + "word " * 900)
    answer = playground.start().locator(".answer")
    expect(answer.locator("p")).to_be_visible()
    answer.locator("h1").select_text()
    expect(answer).to_contain_text("word " * (answer.text_content().count("word") + 2))
    assert playground.page.evaluate("getSelection().toString()") == "Title"
    expect(playground.button("Stop")).to_be_visible()


def test_an_answer_that_cannot_be_rendered_is_shown_as_it_is(visit, server):
    playground = visit(server)
    playground.page.route(
        RENDER, lambda route: route.abort() if "end" in route.request.post_data else route.fallback()
    )
    playground.dictate(text := "**word** " * 30 + "end")
    assert playground.ask().locator(".answer").text_content() == text


def test_keep_alives_are_skipped(visit, server):
    playground = visit(server)
    chunk = json.dumps({"choices": [{"delta": {"content": "Blue"}}]})
    stream = f": keep-alive\n\ndata: {chunk}\n\ndata: [DONE]\n\n"
    playground.page.route(CHAT, lambda route: route.fulfill(body=stream))
    expect(playground.ask().locator(".answer")).to_have_text("Blue")


def test_few_max_tokens_leave_room_for_the_answer(visit, server):
    playground = visit(server)
    playground.set({"Max tokens": 100})
    reply = playground.ask()
    assert "reasoning_max_tokens" not in playground.sent[-1]
    expect(reply.locator(".thinking")).to_be_hidden()

    playground.set({"Budget": 96, "Max tokens": 32})
    expect(playground.ask().locator(".count")).to_have_text("16 / 16 tokens · budget reached")


def test_a_double_click_on_send_sends(visit, server):
    playground = visit(server)
    playground.set({"Max tokens": 40, "Message": QUESTION})
    playground.button("Send").dblclick(delay=20)
    playground.wait()
    expect(playground.page.locator(".figures")).to_contain_text("cut off at max tokens")


def test_a_message_that_was_stopped_before_its_refusal_is_left_out(visit, server, cat):
    playground = visit(server)
    playground.set({"Max tokens": 4})
    playground.attach(cat)
    playground.hold()
    playground.start()
    playground.button("Stop").click()
    expect(playground.page.locator(".figures")).to_have_text("stopped · left out of the chat")
    expect(playground.ask("Hello").locator(".figures")).to_contain_text("4 tokens")
    assert playground.sent[-1]["messages"] == user("Hello")


def test_a_refused_message_and_what_was_typed_since_are_both_kept(visit, server, cat):
    playground = visit(server)
    playground.attach(cat)
    held = playground.hold()
    playground.start("First")
    expect(playground.button("Stop")).to_be_visible()
    playground.set({"Message": "Second"})
    wait_until(lambda: playground.page.evaluate("true") and held)[0].fallback()
    expect(playground.page.get_by_role("alert")).to_contain_text("reads only text")
    expect(playground.page.locator(".question")).to_have_text("First")
    playground.button("Edit").click()
    expect(playground.page.get_by_label("Message")).to_have_value("First\n\nSecond")
    expect(playground.button("Remove this image")).to_be_visible()
    expect(playground.page.locator(".question")).to_have_count(0)


def test_retry_replaces_the_last_reply_under_the_present_settings(visit, server):
    playground = visit(server)
    playground.set({"Max tokens": 4})
    playground.ask("One")
    playground.ask("Two")
    playground.set({"Max tokens": 6, "Message": "Three"})
    playground.button("Retry").click()
    expect(playground.page.locator(".figures")).to_contain_text(["4 tokens", "6 tokens"])
    assert playground.sent[2] == playground.sent[1] | {"max_tokens": 6}
    expect(playground.page.locator(".question")).to_have_text(["One", "Two"])
    expect(playground.page.get_by_label("Message")).to_have_value("Three")


def test_the_view_follows_as_the_box_grows_until_the_reader_scrolls_away(visit, server):
    playground = visit(server)
    page, scroller = playground.page, playground.page.locator("#scroller")

    def gap_after_more():
        page.evaluate(TWO_FRAMES)
        expect(answer.nth(answer.count() + 2)).to_be_attached()
        page.evaluate(TWO_FRAMES)
        return scroller.evaluate(GAP)

    playground.set({"Max tokens": 1900})
    playground.dictate("word\n\n" * 900)
    answer = playground.start("line\n" * 40).locator(".answer p")
    playground.set({"Message": "line\n" * 8})
    gap_after_more()
    wait_until(lambda: scroller.evaluate(GAP) < 2)
    scroller.evaluate("box => box.scrollBy(0, -200)")
    assert gap_after_more() > 200


def test_the_message_box_has_the_focus_after_each_button(visit, server, cat):
    playground = visit(server)
    playground.attach(cat)
    playground.set({"Max tokens": 2000, "Message": QUESTION})
    for name in ("Remove this image", "Send", "Answer now", "Stop", "Retry", "New chat"):
        playground.button(name).press("Enter")
        expect(playground.page.get_by_label("Message")).to_be_focused()


def test_tab_does_not_go_behind_the_open_settings(visit, server):
    playground = visit(server, viewport=PHONE)
    playground.button("Settings").click()
    playground.page.keyboard.press("Tab")
    expect(playground.page.get_by_label("Budget")).to_be_focused()
    playground.page.keyboard.press("Escape")
    expect(playground.page.get_by_label("Message")).to_be_focused()


def test_a_dropped_picture_is_attached_and_a_large_one_is_shrunk(visit, server, cat):
    playground = visit(server)
    drop = """([data, type]) => {
        const dataTransfer = new DataTransfer();
        const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt());
        dataTransfer.items.add(new File([bytes], "dropped", { type }));
        const event = new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true });
        return document.body.dispatchEvent(event);
    }"""
    left_to_the_browser = playground.page.evaluate(drop, [base64.b64encode(cat).decode(), "image/png"])
    assert not left_to_the_browser
    playground.attach(b"no picture", "notes.png")
    expect(playground.page.get_by_role("alert")).to_contain_text("notes.png is not an image")
    Image.new("RGBA", (6000, 3000)).save(large := io.BytesIO(), "PNG")
    playground.attach(large.getvalue())
    expect(playground.start().get_by_role("alert")).to_contain_text("reads only text")

    parts = playground.sent[-1]["messages"][0]["content"][:-1]
    small, shrunk = (base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts)
    assert small == cat
    picture = Image.open(io.BytesIO(shrunk))
    assert (picture.size, picture.getpixel((0, 0))) == ((2048, 1024), (255, 255, 255))


def test_a_schema_is_taken_out_of_its_wrapper(visit, server):
    playground = visit(server)
    playground.set({"Max tokens": 1})
    schema = {"type": "object", "properties": {"schema": {"type": "string"}}}
    named = {"name": "sky", "strict": True, "schema": schema}
    whole = {"type": "json_schema", "json_schema": named}
    for pasted in (schema, named, whole, {"response_format": whole}, {"type": "json_schema"} | named):
        playground.set({"JSON schema": json.dumps(pasted)})
        playground.ask()
        assert playground.sent.pop()["response_format"]["json_schema"]["schema"] == schema


def test_a_reload_asks_first_only_if_there_is_a_chat_to_lose(visit, server):
    playground = visit(server)
    asked = []
    playground.page.on("dialog", lambda dialog: (asked.append(dialog.type), dialog.accept()))
    playground.button("New chat").click()
    playground.page.reload()
    assert not asked
    playground.set({"Max tokens": 2})
    playground.ask()
    playground.page.reload()
    assert asked == ["beforeunload"]


def test_a_model_that_cannot_think_has_no_thinking_controls(visit, plain_model):
    with Server(plain_model, "--served-model-name", "plain", "--max-model-len", 256) as server:
        playground = visit(server)
        expect(playground.page.locator("#model")).to_have_text("plain")
        expect(playground.page.get_by_label("Budget")).to_be_hidden()
        expect(playground.page.get_by_text("You decide how long it thinks")).to_be_hidden()
