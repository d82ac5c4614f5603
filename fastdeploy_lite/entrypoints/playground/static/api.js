// Calls to the server. Paths are relative, so that the page also works under a proxy's prefix.

const CHAT_PATH = "v1/chat/completions";

const apiKey = () => byId("key").value.trim();

async function call(path, options = {}) {
  const key = apiKey();
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error(`The request could not be sent: ${error.message}`);
  });
  if (response.ok) return response;
  if (response.status === 401) {
    if (key) throw new Error("That API key is wrong. Correct it in the settings.");
    throw new Error("This server needs its API key. Enter it in the settings.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

const post = (path, body, signal) => call(path, { method: "POST", body: JSON.stringify(body), signal });

async function* streamChat(request, signal) {
  const response = await post(CHAT_PATH, { ...request, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unread + piece.value).split("\n");
    unread = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data: ")) continue; // such as a keep-alive
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

// A quoted here-document needs no escaping, and holds an image that would be too long for an argument.
function curlCommand(request) {
  const key = apiKey() ? ' -H "Authorization: Bearer $FD_API_KEY"' : "";
  const head = `curl -g '${new URL(CHAT_PATH, location.href)}'${key} -H 'Content-Type: application/json'`;
  return `${head} -d @- <<'END'\n${JSON.stringify(request, null, 2)}\nEND\n`;
}
