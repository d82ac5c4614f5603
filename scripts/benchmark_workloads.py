"""The benchmark's rows: what each sends to a server, and how the replies are rated."""

import argparse
from collections.abc import Callable

from benchmark_client import Json, Server, Stream, decode_rate, overall_rate, prefill_rate
from benchmark_texts import Texts

ROWS = [
    *("one-stream", "many-streams", "prefill", "long-context", "prefix-hit", "interrupted"),
    *("long-streams", "choices", "chat", "agent"),
]
TOOL_NAMES = ["read_file", "write_file", "list_folder", "search", "run_command", "open_page"]
PARAMETERS = {"type": "object", "properties": {"target": {"type": "string"}}, "required": ["target"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in TOOL_NAMES]
RESULT_WORDS = 100

Plan = tuple[Callable[[Server], list[Stream]], Callable[[list[Stream]], float]]


def together(timed: list[Json], *, after: list[Json] | None = None) -> Callable[[Server], list[Stream]]:
    """The prompts that it comes `after` are cached first."""

    def run(server: Server) -> list[Stream]:
        if after:
            server.run([body | {"max_tokens": 1} for body in after])
        return server.run(timed)

    return run


class Workloads:
    def __init__(self, texts: Texts, options: argparse.Namespace) -> None:
        self._texts = texts
        self._options = options

    def plan(self, row: str) -> Plan:
        """Every server gets the same plan."""
        texts, options = self._texts, self._options
        match row:
            case "one-stream" | "many-streams":
                count = 1 if row == "one-stream" else options.streams
                return together([self._chat(texts.question()) for _ in range(count)]), decode_rate
            case "long-context":
                return together([self._chat(texts.document(options.context_words))]), decode_rate
            case "choices":
                chat = self._chat(texts.document(options.context_words))
                return together([chat | {"n": options.choices}], after=[chat]), decode_rate
            case "long-streams":
                chats = [self._chat(texts.document(options.prefill_words)) for _ in range(options.streams)]
                return together(chats, after=chats), decode_rate
            case "interrupted":
                chats = [self._chat(texts.question()) for _ in range(4)]
                prompts = [self._prompt() | {"wait": 1 + 2 * index} for index in range(3)]
                return together(chats + prompts), lambda streams: decode_rate(streams[:4])
            case "prefill":
                return together([self._prompt()]), prefill_rate
            case "prefix-hit":
                first = self._prompt()
                longer = first | {"prompt": f"{first['prompt']}\n{texts.question()}"}
                return together([longer], after=[first]), prefill_rate
            case "chat":
                return self._conversation(), overall_rate
        return self._agent_loop(), overall_rate

    def _prompt(self) -> Json:
        return {"prompt": self._texts.document(self._options.prefill_words), "max_tokens": 1}

    def _chat(self, question: str) -> Json:
        system = {"role": "system", "content": f"{self._texts.label()} Think it through, and answer in full."}
        return {
            "messages": [system, {"role": "user", "content": question}],
            "max_tokens": self._options.tokens,
            "reasoning_max_tokens": -1,  # forced text is easy to draft
        }

    def _conversation(self) -> Callable[[Server], list[Stream]]:
        first, *later = (self._texts.question() for _ in range(self._options.turns))
        body = self._chat(first)

        def run(server: Server) -> list[Stream]:
            messages, streams = list(body["messages"]), server.run([body])
            for question in later:
                messages.append({"role": "assistant", "content": streams[-1].text})
                messages.append({"role": "user", "content": question})
                streams += server.run([body | {"messages": messages}])
            return streams

        return run

    def _agent_loop(self) -> Callable[[Server], list[Stream]]:
        """The calls in the history are scripted, so that every server reads the same prompts."""
        bodies = [self._chat(self._texts.document(self._options.context_words)) | {"tools": TOOLS}]
        for turn in range(self._options.turns):
            function = {"name": "read_file", "arguments": f'{{"target": "notes/{turn}.txt"}}'}
            call = {"id": f"call_{turn}", "type": "function", "function": function}
            messages = [
                *bodies[-1]["messages"],
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call["id"], "content": self._texts.document(RESULT_WORDS)},
            ]
            bodies.append(bodies[0] | {"messages": messages})

        def run(server: Server) -> list[Stream]:
            server.run([bodies[0] | {"max_tokens": 1}])
            return [stream for body in bodies[1:] for stream in server.run([body])]

        return run
