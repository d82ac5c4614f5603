"""Calls as each family's published template prints them, written without the table that is under test."""

import json

from tests.support.templates import with_deepseek_markers

FORMAT_NAMES = ["hermes", "qwen3_xml", "llama3_json", "deepseek_v3", "deepseek_v31"]
# What comes before the calls, each call, what comes between two, and what comes after them.
LAYOUTS = {
    "hermes": ("", '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>', "\n", ""),
    "qwen3_xml": ("", "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>", "\n", ""),
    "llama3_json": ("", '{"name": "NAME", "parameters": ARGUMENTS}', "; ", ""),
    "deepseek_v3": (
        "[[tool calls begin]]",
        "[[tool call begin]]function[[tool sep]]NAME\n```json\nARGUMENTS\n```[[tool call end]]",
        "\n",
        "[[tool calls end]]",
    ),
    "deepseek_v31": (
        "[[tool calls begin]]",
        "[[tool call begin]]NAME[[tool sep]]ARGUMENTS[[tool call end]]",
        "",
        "[[tool calls end]]",
    ),
}


def in_tags(arguments):
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())


def written(format_name, *calls):
    """Each call is a name and its arguments."""
    before, call, between, after = map(with_deepseek_markers, LAYOUTS[format_name])
    write = in_tags if format_name == "qwen3_xml" else json.dumps
    each = (call.replace("NAME", name).replace("ARGUMENTS", write(arguments)) for name, arguments in calls)
    return before + between.join(each) + after
