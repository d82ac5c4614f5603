"""Writes down the states of an automaton from which an end can be reached."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from fastdeploy_lite.model_executor.guided_decoding.tables import Automaton
from fastdeploy_lite.model_executor.guided_decoding.translation.refusal import UnenforceableError

State = TypeVar("State", bound=Hashable)

MAX_STATES = 100_000


def explore(
    start: State, moves: Callable[[State], Iterable[tuple[int, State]]], is_end: Callable[[State], bool]
) -> Automaton | None:
    """`moves` gives each label with the state that it leads to. None: no end can be reached."""
    states, numbers = [start], {start: 0}
    edges: list[list[tuple[int, int]]] = []
    sources = defaultdict(list)
    for number, state in enumerate(states):
        edges.append([])
        for label, target in moves(state):
            if numbers.setdefault(target, len(states)) == len(states):
                states.append(target)
            edges[number].append((label, numbers[target]))
            sources[numbers[target]].append(number)
        if len(states) > MAX_STATES:
            raise UnenforceableError(f"needs over {MAX_STATES:,} states")
    nearest = [number for number, state in enumerate(states) if is_end(state)]
    shortest = dict.fromkeys(nearest, 0)
    for number in nearest:
        for source in sources[number]:
            if source not in shortest:
                shortest[source] = shortest[number] + 1
                nearest.append(source)
    if 0 not in shortest:
        return None
    kept = {number: index for index, number in enumerate(sorted(shortest))}
    return Automaton(
        tuple(tuple((label, kept[to]) for label, to in edges[number] if to in kept) for number in kept),
        tuple(shortest[number] for number in kept),
    )
