"""Measures how often a server is right for a client that knows nothing about it, beside thinking off.

    quality.py problems.jsonl --url http://127.0.0.1:8000 --max-tokens 256 512 1024

Each line of the file is {"question": ..., "answer": ...}, or {"messages": ..., "tools": ..., "calls": ...}.
A call is {"name": ..., "arguments": {"city": ["Lyon", "Lyons"], "unit": ["celsius", ""]}}: each argument
lists its accepted values, with "" if it may be left out. Text is compared without case or punctuation.
Replies are appended to --results, so a run resumes where it stopped. The key comes from OPENAI_API_KEY.
"""

import json

from evaluation import Point, Setting, gather, positive, run_script, shared_options, table

SWITCH = {"default": None, "off": False, "on": True}


def _with_switch(extra: str, thinking: str) -> str:
    """In the one spelling that vLLM, SGLang, llama.cpp and FastDeploy all read."""
    fields = json.loads(extra)
    if SWITCH[thinking] is not None:
        fields.setdefault("chat_template_kwargs", {})["enable_thinking"] = SWITCH[thinking]
    return json.dumps(fields, sort_keys=True)


def main() -> None:
    parser = shared_options(__doc__, "quality.jsonl")
    parser.add_argument("--max-tokens", nargs="+", type=positive, default=[256, 512, 1024])
    parser.add_argument("--thinking", nargs="+", choices=SWITCH, default=["default", "off"])
    options = parser.parse_args()

    def named_settings(model: str) -> dict[Setting, str]:
        return {
            Setting(
                model, None, None, limit, options.seed, options.instruction, _with_switch(options.extra, name)
            ): name
            for limit in options.max_tokens
            for name in options.thinking
        }

    results = gather(options, named_settings)
    rows = [
        {"model": model, "max_tokens": str(setting.max_tokens), "thinking": name}
        | Point(setting, list(results[setting].values())).row()
        for model in sorted({setting.model for setting in results})
        for setting, name in named_settings(model).items()
        if setting in results
    ]
    if not rows:
        raise SystemExit(f"{options.results} has no replies with these settings.")
    print(table(rows))


if __name__ == "__main__":
    run_script(main)
