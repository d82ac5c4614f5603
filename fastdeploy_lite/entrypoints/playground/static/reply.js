// Shows one reply: its thinking, its answer and its figures.

const THINKING_ENDS = {
  model: "finished by itself",
  budget: "budget reached",
  deadline: "time ran out",
  loop: "stopped in a loop",
  client: "you asked for the answer",
};

class ReplyView {
  tokens = 0;
  thought = 0;

  constructor(request) {
    this.root = byId("reply").content.firstElementChild.cloneNode(true);
    this.answer = new AnswerView(this.find(".answer"), { isJson: Boolean(request.response_format) });
    this.budget = request.reasoning_max_tokens;
    this.find("progress").max = this.budget > 0 ? this.budget : request.max_tokens;
    follow(this.find(".thoughts"), this.find(".thoughts div"));
    onPress(this.find(".answer-now"), () => this.answerNow());
    copyOnPress(this.find(".copy-answer"), () => this.answer.text);
    copyOnPress(this.find(".copy-curl"), () => curlCommand(request));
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
      this.thought += 1;
      this.find(".thinking").hidden = false;
      this.find(".thoughts div").append(choice.delta.reasoning_content);
      this.showThinking();
    }
    if (choice.reasoning_end_reason) this.endThinking(THINKING_ENDS[choice.reasoning_end_reason]);
    if (choice.delta.content) {
      this.answer.add(choice.delta.content);
      this.find(".copy-answer").hidden = false;
    }
    this.showFigures(choice.finish_reason === "length" && "cut off at max tokens");
  }

  end(error) {
    const stopped = error?.name === "AbortError";
    this.endThinking();
    if (error && !stopped) showError(this.find(".error"), error.message);
    if (error) this.showFigures(stopped && "stopped");
    this.root.classList.add(this.tokens ? "ended" : "unanswered");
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
    const rate = this.rate && `${this.rate.toFixed(1)} tokens/s`;
    const figures = this.tokens ? [`${this.tokens} tokens`, rate, note] : [note, "left out of the chat"];
    this.find(".figures").textContent = figures.filter(Boolean).join(" · ");
  }

  async answerNow() {
    const button = this.find(".answer-now");
    button.disabled = true;
    try {
      await post(`${CHAT_PATH}/${this.id}/answer_now`);
    } catch (error) {
      // The reply may have ended while the call was on its way.
      if (!button.hidden) showError(this.find(".error"), error.message);
      button.disabled = false;
    }
  }
}
