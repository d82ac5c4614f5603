// The conversation: its turns, and the reply that is being written.

let turns = [];
let running = null; // the AbortController of that reply

const scrollToEnd = follow(byId("scroller"), byId("chat"));

function userMessage({ text, images }) {
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  return { role: "user", content: images.length ? parts : text };
}

// A message that got no token may be one that the server refuses, and would then break every later turn.
function messagesOf({ question, reply }) {
  return reply.tokens ? [userMessage(question), { role: "assistant", content: reply.answer.text }] : [];
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  byId("chat").classList.toggle("running", Boolean(running));
}

function removeTurn(turn) {
  turns = turns.filter((other) => other !== turn);
  turn.bubble.remove();
  turn.reply.root.remove();
}

// Puts the message back in the box, before whatever has been typed since.
function editTurn(turn) {
  removeTurn(turn);
  byId("message").value = [turn.question.text, byId("message").value].filter(Boolean).join("\n\n");
  turn.question.images.forEach(attach);
}

function addTurn(question, reply) {
  const bubble = element("div", { className: "question" });
  bubble.append(...question.images.map((src) => element("img", { src, alt: "Your image" })), question.text);
  const turn = { question, bubble, reply };
  onPress(reply.find(".retry"), () => ask(question, turn));
  onPress(reply.find(".edit"), () => editTurn(turn));
  turns.push(turn);
  byId("chat").append(bubble, reply.root);
  scrollToEnd();
}

async function writeReply(request, reply) {
  setRunning(new AbortController());
  try {
    for await (const chunk of streamChat(request, running.signal)) reply.add(chunk);
    reply.end();
  } catch (error) {
    reply.end(error);
  } finally {
    setRunning(null);
  }
}

// Returns whether the question was sent. If so, it takes the place of the turn `replaced`.
function ask(question, replaced) {
  if (running || !settingsAreValid()) return false;
  const earlier = turns.filter((turn) => turn !== replaced).flatMap(messagesOf);
  let request;
  try {
    request = requestFor([...earlier, userMessage(question)]);
  } catch (error) {
    showProblem(error.message);
    return false;
  }
  const reply = new ReplyView(request);
  showProblem("");
  if (replaced) removeTurn(replaced);
  addTurn(question, reply);
  writeReply(request, reply);
  return true;
}

function stopReply() {
  running?.abort();
}

function newChat() {
  stopReply();
  turns.forEach(removeTurn);
  showProblem("");
}
