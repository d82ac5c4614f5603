// Shows an answer as it grows. The server turns its Markdown and LaTeX into sanitized HTML.

// The page's policy allows no other way from a string to markup.
const asIs = { createHTML: (html) => html };
const rendered = window.trustedTypes?.createPolicy("rendered", asIs) ?? asIs;

// Each call renders the whole text, so a longer one is sent less often.
const pauseAfter = (text) => new Promise((resolve) => setTimeout(resolve, 60 + text.length / 40));

function withCopyButtons(block) {
  const holder = element("div");
  holder.append(block.cloneNode(true));
  for (const pre of holder.querySelectorAll("pre")) {
    const button = element("button", { type: "button", className: "small", textContent: "Copy code" });
    // Without the last line break, a command that is pasted into a shell does not run at once.
    copyOnPress(button, () => pre.textContent.replace(/\n$/, ""));
    const frame = element("div", { className: "listing" });
    pre.replaceWith(frame);
    frame.append(button, pre);
  }
  return holder.firstChild;
}

class AnswerView {
  text = "";
  #blocks = []; // the HTML of each child of the root
  #rendering = false;

  constructor(root, { isJson }) {
    this.root = root;
    this.isJson = isJson;
    root.classList.toggle("code", isJson);
  }

  add(piece) {
    this.text += piece;
    if (!this.#blocks.length) this.root.append(piece);
    if (!this.isJson && !this.#rendering) this.#keepUp();
  }

  async #keepUp() {
    this.#rendering = this.root.ariaBusy = true;
    for (let sent; sent !== this.text && this.root.isConnected; await pauseAfter(sent)) {
      sent = this.text;
      try {
        this.#showHtml((await (await post("playground/render", { text: sent })).json()).html);
      } catch {
        this.#showPlain();
        await new Promise((resolve) => setTimeout(resolve, 2000)); // the server may be busy
      }
    }
    this.#rendering = this.root.ariaBusy = false;
  }

  #showPlain() {
    this.#blocks = [];
    this.root.classList.remove("rendered");
    this.root.textContent = this.text;
  }

  // Blocks that have not changed stay, and so do the selection and the focus within them.
  #showHtml(html) {
    const blocks = [...element("template", { innerHTML: rendered.createHTML(html) }).content.children];
    if (!blocks.length) return this.#showPlain();
    const sources = blocks.map((block) => block.outerHTML);
    let kept = 0;
    while (kept < sources.length && sources[kept] === this.#blocks[kept]) kept += 1;
    if (!kept) this.root.replaceChildren();
    while (this.root.children.length > kept) this.root.lastChild.remove();
    this.root.append(...blocks.slice(kept).map(withCopyButtons));
    this.root.classList.add("rendered");
    this.#blocks = sources;
  }
}
