"""Edits to messages in the form that templates read, whose content is text or, with images, parts."""

from itertools import takewhile
from typing import Any

Json = dict[str, Any]

NO_RESULT = "(No result was given.)"


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def joined(run: list[Json]) -> Json:
    """Neighbours of one role, as one message."""
    message = {name: value for each in run for name, value in each.items()}
    contents = [each["content"] for each in run if each["content"]]
    if all(isinstance(content, str) for content in contents):
        message["content"] = "\n\n".join(contents)
    else:
        lists = [[text_part(content)] if isinstance(content, str) else content for content in contents]
        message["content"] = [part for parts in lists for part in (text_part("\n\n"), *parts)][1:]
    if calls := [call for each in run for call in each.get("tool_calls", ())]:
        message["tool_calls"] = calls
    return message


def opening_system_messages(messages: list[Json]) -> list[Json]:
    return list(takewhile(lambda message: message["role"] == "system", messages))


def with_instructions(messages: list[Json], text: str) -> list[Json]:
    """After the opening system text, where they stay in the cached prefix from turn to turn."""
    opening = opening_system_messages(messages)
    last = joined([*opening[-1:], {"role": "system", "content": text}])
    return [*opening[:-1], last, *messages[len(opening) :]]


def with_results_beside_calls(messages: list[Json]) -> list[Json]:
    """Templates print no ids, so a model can pair a result with its call only by their places."""
    turns: list[tuple[Json, list[list[Json]]]] = []  # each message, and the results of each of its calls
    by_id: dict[str, list[list[Json]]] = {}  # some clients give several calls one id, or reuse ids each turn
    unanswered: list[list[Json]] = []  # for results with no known id: the latest calls that none names
    result_ids = {each.get("tool_call_id") for each in messages if each["role"] == "tool"}
    for message in messages:
        if message["role"] != "tool":
            calls = message.get("tool_calls", [])
            places: list[list[Json]] = [[] for _ in calls]
            turns.append((message, places))
            own: dict[str, list[list[Json]]] = {}
            unanswered = []
            for call, place in zip(reversed(calls), reversed(places), strict=True):
                is_named = "id" in call and call["id"] in result_ids
                (own.setdefault(call["id"], []) if is_named else unanswered).append(place)
            by_id.update(own)
        elif places := by_id.get(message.get("tool_call_id", ""), []):
            (places.pop() if places[1:] else places[0]).append(message)
        elif unanswered:
            unanswered.pop().append(message)
        else:
            turns.append((message, []))
    return [each for message, places in turns for each in (message, *_results(message, places))]


def _results(message: Json, places: list[list[Json]]) -> list[Json]:
    """A call that has no result gets a stand-in if a later one has, which would otherwise take its place."""
    last = max((index for index, place in enumerate(places) if place), default=-1)
    return [
        joined(place or [{"role": "tool", "content": NO_RESULT, "tool_call_id": call.get("id")}])
        for call, place in zip(message.get("tool_calls", ()), places[: last + 1], strict=False)
    ]
