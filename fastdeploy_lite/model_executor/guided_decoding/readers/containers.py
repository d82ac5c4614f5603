"""What may come next in an array or an object, such that it can still be finished.

Values are frozen, so that they can be compared as JSON compares them: null, true and false are bytes, and an
array or an object is its opening bracket and a set of pairs, each of an index or a key and its value.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from fastdeploy_lite.model_executor.guided_decoding.readers import numbers, strings
from fastdeploy_lite.model_executor.guided_decoding.readers.strings import Listed, Spelling
from fastdeploy_lite.model_executor.guided_decoding.tables import (
    NO_LIMIT,
    Array,
    Keyword,
    Number,
    Object,
    Places,
)

Members = dict[Any, Any]  # the values so far, by index or key
NONE: frozenset[Any] = frozenset()
OPENERS: dict[type, bytes] = {Array: b"[", Object: b"{"}


class Lane(Struct, frozen=True, cache_hash=True, gc=False):
    """One shape that a value may yet turn out to have."""

    shape: Any
    # Values that it must not equal. Within a container: those that it still could, less the members so far.
    excluded: frozenset[Any] = NONE
    state: int = 0  # of an array's automaton, or the strays that an object has


def opened(lane: Lane) -> Lane:
    if not lane.excluded:
        return lane
    opener = OPENERS[type(lane.shape)]
    own = (value[1] for value in lane.excluded if isinstance(value, tuple) and value[0] == opener)
    return Lane(lane.shape, frozenset(own))


def with_member(lane: Lane, key: Any, value: Any) -> Lane:
    if not lane.excluded:
        return lane
    pair = {(key, value)}
    return Lane(lane.shape, frozenset(rest - pair for rest in lane.excluded if rest >= pair), lane.state)


def can_close(lane: Lane, members: Members) -> bool:
    shape, state = lane.shape, lane.state
    if len(members) < shape.least or NONE in lane.excluded:
        return False
    if isinstance(shape, Array):
        return not shape.automaton.shortest[state]
    return bool(state == shape.strays and members.keys() >= shape.required)


def options(places: Places, lane: Lane, members: Members, key: Any) -> Iterator[tuple[Lane, Lane]]:
    """Each lane for the value under a key or index, with the container's own once that is written."""
    shape, excluded = lane.shape, lane.excluded
    is_array = isinstance(shape, Array)
    for place, state in _item_moves(lane, key) if is_array else _member_moves(lane, members, key):
        onward = Lane(shape, excluded, state)
        dead = _dead_ends(places, onward, members, key) if excluded else NONE
        if is_array and shape.unique:
            dead = dead.union(members.values())
        for inner in places[place]:
            if not dead or _has_value(places, Lane(inner, dead)):
                yield Lane(inner, dead), onward


def next_keys(places: Places, lane: Lane, members: Members) -> list[Spelling]:
    shape: Object = lane.shape
    words, dead = tuple(_open_names(lane, members)), set()
    if lane.excluded:
        dead = {key for key in _rival_keys(lane) if not any(options(places, lane, members, key))}
        words = tuple(name for name in words if name not in dead)
    return [*([Listed(words)] if words else []), *(_other_keys(lane, members, dead) if shape.others else ())]


def _rival_keys(lane: Lane) -> set[str]:
    return {key for rest in lane.excluded for key, _ in rest}


def _item_moves(lane: Lane, index: int) -> list[tuple[int, int]]:
    automaton, room = lane.shape.automaton, lane.shape.most - index
    return [move for move in automaton.edges[lane.state] if automaton.shortest[move[1]] < room]


def _spare_members(lane: Lane, members: Members) -> int:
    """How many more it has room for, beside those that it must have."""
    shape: Object = lane.shape
    if shape.most == NO_LIMIT:
        return NO_LIMIT
    return (
        shape.most
        - len(members)
        - len(shape.required.difference(members))
        - (shape.strays & ~lane.state).bit_count()
    )


def _open_names(lane: Lane, members: Members) -> list[str]:
    shape: Object = lane.shape
    follows, spare = shape.follows, _spare_members(lane, members)
    return [
        name
        for name, place in shape.named.items()
        if place is not None
        and name not in members
        and (name not in follows or follows[name] in members)
        and (spare or name in shape.required)
    ]


def _open_others(lane: Lane, members: Members) -> list[Any]:
    spare = _spare_members(lane, members)
    return [other for other in lane.shape.others if spare or other.strays & ~lane.state]


def _other_keys(lane: Lane, members: Members, dead: set[str]) -> Iterator[Spelling]:
    taken = [*lane.shape.named, *members, *dead]
    return filter(None, (strings.begin(other.key, taken) for other in _open_others(lane, members)))


def _member_moves(lane: Lane, members: Members, key: str) -> list[tuple[int, int]]:
    shape: Object = lane.shape
    if key in members:
        return []
    if key not in shape.named:
        others = _open_others(lane, members)
        return [(each.place, lane.state | each.strays) for each in others if strings.holds(each.key, key)]
    place, in_order = shape.named[key], key not in shape.follows or shape.follows[key] in members
    has_room = key in shape.required or _spare_members(lane, members)
    return [(place, lane.state)] if place is not None and in_order and has_room else []


def _dead_ends(places: Places, onward: Lane, members: Members, key: Any) -> frozenset[Any]:
    """The values for this key after which the container could only become one that is excluded."""
    rivals = defaultdict(set)
    for rest in onward.excluded:
        for pair in rest:
            if pair[0] == key:
                rivals[pair[1]].add(rest - {pair})
    return frozenset(
        value
        for value, rests in rivals.items()
        if not _can_finish(places, Lane(onward.shape, frozenset(rests), onward.state), members | {key: value})
    )


def _can_finish(places: Places, lane: Lane, members: Members) -> bool:
    if not lane.excluded or can_close(lane, members):
        return True
    if isinstance(lane.shape, Array):
        return any(options(places, lane, members, len(members)))
    doubtful = _rival_keys(lane)
    return any(_other_keys(lane, members, doubtful)) or any(
        any(options(places, lane, members, key)) for key in {*_open_names(lane, members), *doubtful}
    )


def _has_value(places: Places, lane: Lane) -> bool:
    shape, excluded = lane.shape, lane.excluded
    if isinstance(shape, Keyword):
        return shape.text not in excluded
    if isinstance(shape, Number):
        return numbers.can_finish(shape, excluded, b"")
    if isinstance(shape, Array | Object):
        return _can_finish(places, opened(lane), {})
    return strings.begin(shape, excluded) is not None
