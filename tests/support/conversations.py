"""A conversation with everything that templates lose."""


def call(name, city):
    arguments = f'{{"city": "{city}"}}'
    return {"id": f"call_{city}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(city, text):
    return {"role": "tool", "tool_call_id": f"call_{city}", "content": text}


def said(role, text, **fields):
    return {"role": role, "content": text, **fields}


TOOLS = [{"type": "function", "function": {"name": "warmth", "description": "Tells degrees"}}]
MIXED = [
    said("system", "Be brief"),
    said("developer", "Be kind"),
    said("assistant", "Welcome aboard"),
    said("user", "Good morning"),
    said("user", "Anyone there"),
    said("assistant", "Right here", tool_calls=[]),
    said("system", "Use Celsius"),
    said("user", "Compare three towns"),
    said("assistant", "Let me look", tool_calls=[call("warmth", city) for city in ("Lyon", "Turin", "Graz")]),
    result("Graz", "minus four"),
    result("Lyon", "plus three"),
    result("Turin", "seventeen"),
    said("assistant", "Turin wins"),
    said("user", "One more town"),
    said("developer", "Round down"),
    said("assistant", None, reasoning_content="North now", tool_calls=[call("warmth", "Oslo")]),
    result("Oslo", "minus nine"),
]
# Each must come before the next in its list.
IN_ORDER = [
    ["Be brief", "Be kind"],
    ["Welcome aboard", "Good morning", "Anyone there", "Right here", "Compare three towns", "Let me look"],
    ["Let me look", "Lyon", "Turin", "Graz", "Turin wins", "One more town", "Oslo", "minus nine"],
    ["Lyon", "plus three", "seventeen", "minus four", "Turin wins"],
    ["Use Celsius", "Round down"],
    ["Tells degrees"],
]


def lost_from(prompt):
    """The lists whose texts are missing from the prompt, or out of order."""
    places = [[prompt.find(text) for text in texts] for texts in IN_ORDER]
    return [texts for texts, at in zip(IN_ORDER, places, strict=True) if at != sorted(at) or -1 in at]
