"""One automaton for the strings that match some patterns and do not match others, by partial derivatives.

A term is what is left of a pattern. A state is a set of terms that the rest of the text must match, or must
not, so lookahead, several patterns at once and negation are all the same thing.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, reduce
from itertools import pairwise
from typing import Any

from fastdeploy_lite.model_executor.guided_decoding.tables import ANY, NO_LIMIT, Automaton, Ranges, Text
from fastdeploy_lite.model_executor.guided_decoding.translation.automata import explore
from fastdeploy_lite.model_executor.guided_decoding.translation.regex_syntax import (
    ANY_CHARACTER,
    Ahead,
    Behind,
    Branch,
    Character,
    Nodes,
    Repeat,
    joined,
    parse,
)

Demands = frozenset[int]  # terms that must match, and the negatives of those that must not
# For each choice of what the rest must then meet, the next characters that lead to it. They are a bit for
# each class of characters that the patterns treat alike, and END for the end of the text.
Moves = dict[Demands, int]

END = 1
NOTHING_MORE, ANYTHING_MORE = 1, 2  # the terms that a pattern ends in
MET: Demands = frozenset()


def text_shape(
    least: int,
    most: int,
    patterns: tuple[str, ...] = (),
    non_patterns: tuple[str, ...] = (),
    *,
    whole: bool = False,
) -> Text | None:
    """A pattern may match anywhere in the text, unless it must match it `whole`. None: no text fits."""
    if not (patterns or non_patterns):
        return Text(least, most) if least <= most else None
    automaton, classes = _automaton(least, patterns, non_patterns, whole)
    return Text(least, most, automaton, classes) if automaton and automaton.shortest[0] <= most else None


@cache
def _automaton(
    least: int, patterns: tuple[str, ...], non_patterns: tuple[str, ...], whole: bool
) -> tuple[Automaton | None, tuple[Ranges, ...]]:
    before, ending = ([], NOTHING_MORE) if whole else ([Repeat(0, NO_LIMIT, [ANY_CHARACTER])], ANYTHING_MORE)
    signed = [([*before, *parse(pattern)], ending, 1) for pattern in patterns]
    signed += [([*before, *parse(pattern, wide=True)], ending, -1) for pattern in non_patterns]
    signed.append(([Repeat(least, least, [ANY_CHARACTER])], ANYTHING_MORE, 1))
    alphabet = _Alphabet([node for nodes, _, _ in signed for node in _leaves(nodes)])
    terms = _Terms(alphabet)
    labels: dict[int, int] = {}

    def moves(state: tuple[Demands, int]) -> Iterator[tuple[int, tuple[Demands, int]]]:
        for demands, bits in terms.moves_of_all(*state).items():
            for group in alphabet.groups:
                if bits & group:
                    yield labels.setdefault(bits & group, len(labels)), (demands, group)

    start = frozenset(sign * terms.push(nodes, last) for nodes, last, sign in signed)
    automaton = explore((start, 0), moves, lambda state: bool(terms.moves_of_all(*state).get(MET, 0) & END))
    return automaton, tuple(map(alphabet.ranges, labels))


def _leaves(nodes: Nodes) -> Iterator[Character | Behind]:
    for node in nodes:
        if isinstance(node, Character | Behind):
            yield node
        else:
            for body in node.options if isinstance(node, Branch) else [node.body]:
                yield from _leaves(body)


class _Alphabet:
    def __init__(self, leaves: list[Character | Behind]) -> None:
        sets = list(dict.fromkeys(leaf.ranges for leaf in leaves))
        bounds = sorted({bound for ranges in sets for bound in ranges})
        owners: list[list[Ranges]] = [[] for _ in bounds]
        for ranges in sets:
            places = [bisect_left(bounds, bound) for bound in ranges]
            for first, end in zip(places[::2], places[1::2], strict=True):
                for place in range(first, end):
                    owners[place].append(ranges)
        classes = defaultdict(list)
        for run, own in zip(pairwise(bounds), owners, strict=False):
            if own:
                classes[tuple(own)].append(run)
        self._runs = list(classes.values())
        self.bits = dict.fromkeys(sets, 0)
        for index, shared in enumerate(classes, 1):
            for ranges in shared:
                self.bits[ranges] |= 1 << index
        self.groups = [self.bits[ANY]]  # of the classes that look alike from after them
        for bits in sorted({self.bits[leaf.ranges] for leaf in leaves if isinstance(leaf, Behind)}):
            self.groups = [part for group in self.groups for part in (group & bits, group & ~bits) if part]

    def ranges(self, bits: int) -> Ranges:
        return joined(run for index, runs in enumerate(self._runs, 1) if bits >> index & 1 for run in runs)


def _either(options: Iterable[Moves]) -> Moves:
    moves: Moves = defaultdict(int)
    for option in options:
        for demands, bits in option.items():
            moves[demands] |= bits
    return moves


def _both(these: Moves, those: Moves) -> Moves:
    return _either({a | b: x & y} for a, x in these.items() for b, y in those.items() if x & y)


class _Terms:
    def __init__(self, alphabet: _Alphabet) -> None:
        self._bits = alphabet.bits
        self._anything = {MET: alphabet.bits[ANY] | END}
        self._terms: list[Any] = [None] * 3  # each is a node, how often it has repeated, and the next term
        self._numbers: dict[Any, int] = {}
        self._moves = cache(self._derive)
        self.moves_of_all = cache(self._derive_all)

    def push(self, nodes: Nodes, rest: int, repeats: int = 0) -> int:
        for node in reversed(nodes):
            term = node, repeats, rest
            if (rest := self._numbers.setdefault(term, len(self._terms))) == len(self._terms):
                self._terms.append(term)
        return rest

    def _derive_all(self, demands: Demands, behind: int) -> Moves:
        return reduce(_both, (self._moves(term, behind) for term in demands), self._anything)

    def _derive(self, term: int, behind: int, floor: int = 0) -> Moves:
        """`behind` is the last character's group. `floor` is where a repeat that took nothing would be."""
        if term < 0:
            refusals = (
                {MET: self._anything[MET] & ~bits} | {frozenset([-each]): bits for each in demands}
                for demands, bits in self._moves(-term, behind).items()
            )
            return reduce(_both, refusals, self._anything)
        if term <= ANYTHING_MORE or term == floor:
            return {NOTHING_MORE: {MET: END}, ANYTHING_MORE: self._anything}.get(term, {})
        node, repeats, rest = self._terms[term]
        if isinstance(node, Character):
            return {frozenset([rest]) - {ANYTHING_MORE}: self._bits[node.ranges]}
        if isinstance(node, Branch):
            return _either(self._moves(self.push(option, rest), behind, floor) for option in node.options)
        if isinstance(node, Behind):
            holds = bool(behind & self._bits[node.ranges]) == node.wanted
            return self._moves(rest, behind, floor) if holds else {}
        if isinstance(node, Ahead):
            ahead = self.push(node.body, ANYTHING_MORE)
            return _both(
                self._moves(ahead if node.wanted else -ahead, behind), self._moves(rest, behind, floor)
            )
        again = self.push([node], rest, min(repeats + 1, node.least if node.most == NO_LIMIT else node.most))
        if repeats < node.least:
            return self._moves(self.push(node.body, again), behind, floor)
        more = self._moves(self.push(node.body, again), behind, again) if repeats < node.most else {}
        return _either([more, self._moves(rest, behind, floor)])
