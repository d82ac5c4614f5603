"use strict";

// Relative, so that the page also works under a proxy's prefix.
const CHAT_PATH = "v1/chat/completions";
const THINKING_ENDS = {
  model: "finished by itself",
  budget: "budget reached",
  deadline: "time ran out",
  loop: "stopped in a loop",
  client: "you asked for the answer",
};

const byId = (id) => document.getElementById(id);
const numberIn = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
const apiKey = () => byId("key").value.trim();

let turns = [];
let running = null; // the AbortController of the reply that is being written

function showError(place, message) {
  place.textContent = message;
  place.hidden = !message;
}

function showSettings(shown) {
  byId("show-settings").setAttribute("aria-expanded", shown);
}

// Runs `change`, and keeps `box` at its end unless the reader has scrolled away.
function following(box, change) {
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (atEnd) box.scrollTop = box.scrollHeight;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (apiKey()) headers.Authorization = `Bearer ${apiKey()}`;
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error(`The request could not be sent: ${error.message}`);
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("This server needs its API key. Enter it in the settings.");
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const events = (unread + piece.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

function responseFormat() {
  if (!byId("schema").value.trim()) return undefined;
  try {
    return { type: "json_schema", json_schema: { name: "answer", schema: JSON.parse(byId("schema").value) } };
  } catch (error) {
    throw new Error(`The schema is not valid JSON: ${error.message}`);
  }
}

function requestFor(question) {
  const system = byId("system").value.trim();
  return {
    messages: [...(system ? [{ role: "system", content: system }] : []), ...turns, question],
    max_tokens: numberIn("max-tokens"),
    reasoning_max_tokens: byId("unlimited").checked ? -1 : numberIn("budget"),
    reasoning_max_seconds: numberIn("seconds"),
    temperature: numberIn("temperature"),
    response_format: responseFormat(),
  };
}

// A quoted here-document needs no escaping, and holds an image that would be too long for an argument.
function curlCommand(request) {
  const key = apiKey() ? ' -H "Authorization: Bearer $FD_API_KEY"' : "";
  const head = `curl -g '${new URL(CHAT_PATH, location.href)}'${key} -H 'Content-Type: application/json'`;
  return `${head} -d @- <<'END'\n${JSON.stringify(request, null, 2)}\nEND\n`;
}

class ReplyView {
  constructor(request) {
    this.root = byId("reply").content.firstElementChild.cloneNode(true);
    this.budget = request.reasoning_max_tokens;
    this.tokens = this.thought = 0;
    this.find("progress").max = this.budget > 0 ? this.budget : request.max_tokens;
    this.find(".answer").classList.toggle("code", Boolean(request.response_format));
    this.find(".answer-now").onclick = () => this.answerNow();
    this.find(".copy").onclick = () => this.copy(curlCommand(request));
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  // The server sends one chunk for each token, so they can be counted as they come.
  add(chunk) {
    const [choice] = chunk.choices;
    const now = performance.now();
    this.id = chunk.id;
    this.firstAt ??= now;
    this.tokens += 1;
    this.rate = now > this.firstAt ? (1000 * (this.tokens - 1)) / (now - this.firstAt) : 0;
    if (typeof choice.delta.reasoning_content === "string") {
      const thoughts = this.find(".thoughts");
      this.thought += 1;
      this.find(".thinking").hidden = false;
      following(thoughts, () => thoughts.append(choice.delta.reasoning_content));
      this.showThinking();
    }
    if (choice.reasoning_end_reason) this.endThinking(THINKING_ENDS[choice.reasoning_end_reason]);
    if (choice.delta.content) this.find(".answer").append(choice.delta.content);
    this.showFigures(choice.finish_reason === "length" && "cut off at max tokens");
  }

  showThinking(note) {
    const count = `${this.thought}${this.budget > 0 ? ` / ${this.budget}` : ""} tokens`;
    this.find(".count").textContent = note ? `${count} · ${note}` : count;
    this.find("progress").value = this.thought;
  }

  endThinking(note) {
    if (this.find(".answer-now").hidden) return;
    this.find(".answer-now").hidden = true;
    this.find("summary b").textContent = "Thought";
    this.showThinking(note);
  }

  showFigures(note) {
    const figures = [`${this.tokens} tokens`, this.rate && `${this.rate.toFixed(1)} tokens/s`, note];
    this.find(".figures").textContent = figures.filter(Boolean).join(" · ");
  }

  async answerNow() {
    const button = this.find(".answer-now");
    button.disabled = true;
    try {
      await call(`${CHAT_PATH}/${this.id}/answer_now`, { method: "POST" });
    } catch (error) {
      // The reply may have ended while the call was on its way.
      if (!button.hidden) showError(this.find(".error"), error.message);
      button.disabled = false;
    }
  }

  async copy(command) {
    try {
      await navigator.clipboard.writeText(command);
      this.find(".copy").textContent = "Copied";
      setTimeout(() => (this.find(".copy").textContent = "Copy as curl"), 1500);
    } catch {
      // Browsers lend the clipboard only to HTTPS and localhost.
      const shown = Object.assign(this.find(".command"), { textContent: command, hidden: false });
      getSelection().selectAllChildren(shown);
    }
  }
}

function attach(url) {
  const button = element("button", { type: "button", ariaLabel: "Remove this image", onclick: () => button.remove() });
  button.append(element("img", { src: url, alt: "" }));
  byId("attachments").append(button);
}

function attachFiles(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.onload = () => attach(reader.result);
    reader.onerror = () => showError(byId("problem"), `${file.name} cannot be read.`);
    if (file.type.startsWith("image/")) reader.readAsDataURL(file);
    else showError(byId("problem"), `${file.name} is not an image.`);
  }
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

async function stream(request, view) {
  const body = JSON.stringify({ ...request, stream: true });
  const response = await call(CHAT_PATH, { method: "POST", body, signal: running.signal });
  for await (const chunk of chunksOf(response)) following(byId("scroller"), () => view.add(chunk));
}

async function ask(text, images) {
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const question = { role: "user", content: images.length ? parts : text };
  const request = requestFor(question);
  const view = new ReplyView(request);
  const bubble = element("div", { className: "question" });
  bubble.append(...images.map((src) => element("img", { src, alt: "Your image" })), text);
  byId("chat").append(bubble, view.root);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  byId("message").value = "";
  byId("attachments").replaceChildren();

  const history = turns; // "New chat" may replace `turns` meanwhile
  setRunning(new AbortController());
  try {
    await stream(request, view);
  } catch (error) {
    if (error.name === "AbortError") view.showFigures("stopped");
    else if (view.tokens) showError(view.find(".error"), error.message);
    else {
      // It was refused, so it goes back to be corrected.
      for (const shown of [bubble, view.root]) shown.remove();
      byId("message").value ||= text;
      images.forEach(attach);
      throw error;
    }
  } finally {
    view.endThinking();
    setRunning(null);
  }
  history.push(question, { role: "assistant", content: view.find(".answer").textContent });
}

function submit(event) {
  event.preventDefault();
  const text = byId("message").value.trim();
  const images = [...byId("attachments").querySelectorAll("img")].map((image) => image.src);
  if (running || !(text || images.length)) return;
  if (!byId("settings").checkValidity()) {
    showSettings(true);
    byId("settings").reportValidity();
    return;
  }
  showError(byId("problem"), "");
  ask(text, images).catch((error) => showError(byId("problem"), error.message));
}

function showBudget() {
  const budget = byId("budget");
  budget.disabled = byId("unlimited").checked;
  byId("budget-shown").value = budget.disabled ? "no limit" : budget.value === "0" ? "off" : `${budget.value} tokens`;
}

async function showModel() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    byId("model").textContent = model.id;
  } catch (error) {
    byId("model").textContent = error.message;
  }
}

byId("composer").onsubmit = submit;
byId("message").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) submit(event);
};
byId("message").onpaste = (event) => attachFiles(event.clipboardData.files);
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attachFiles(target.files);
  target.value = "";
};
byId("stop").onclick = () => running?.abort();
byId("new-chat").onclick = () => {
  running?.abort();
  turns = [];
  byId("chat").replaceChildren();
  showError(byId("problem"), "");
};
byId("show-settings").onclick = ({ target }) => showSettings(target.getAttribute("aria-expanded") === "false");
byId("settings").oninput = showBudget;
byId("max-tokens").onchange = ({ target }) => {
  if (target.validity.valid) byId("budget").max = target.value;
  showBudget();
};
byId("key").onchange = showModel;
showBudget();
showModel();
