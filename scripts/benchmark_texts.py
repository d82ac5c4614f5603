"""The benchmark's prompts. Drafts gain more on some kinds of text than on others, so there are several."""

import inspect
import itertools
import random
from importlib import import_module
from pydoc_data.topics import topics
from typing import NamedTuple

PROSE = [
    "Write a short story about a lighthouse keeper who finds a stranger asleep in the lamp room.",
    "Why did the Roman Republic give way to an empire? Weigh the main explanations.",
    "Explain to a curious teenager how vaccines teach the immune system.",
    "Argue for and against banning cars from the centre of a large city.",
    "Write a letter to a friend who is thinking of leaving a safe job to open a bakery.",
    "What makes a translation of a poem good? Discuss it with examples.",
    "Describe how a river shapes a valley over a million years.",
    "Plan a week of cheap dinners for a family of four, and explain your choices.",
    "How did the printing press change religion and politics in Europe?",
    "Is it ever right to break a promise? Reason it through carefully.",
    "Write a travel essay about crossing a desert by night train.",
    "Explain what inflation is, who gains from it and who loses.",
    "Compare the ways in which bees and ants divide their work.",
    "Write a speech for the retirement of a much-loved school caretaker.",
    "Why do some languages die while others spread?",
    "Advise a new manager whose two best people will not speak to each other.",
]
CODE = [
    "Write a Python class for an LRU cache whose entries also expire, with tests.",
    "Implement Dijkstra's algorithm in C++ with a binary heap, and print the path.",
    "Write a JavaScript function that debounces an async function, and show its use.",
    "Write a Python parser for arithmetic expressions with brackets and unary minus.",
    "Design SQL tables for a lending library, and write a query for overdue books.",
    "Write a Go program that fetches URLs with a pool of workers and a timeout.",
    "Write a Bash script that finds duplicate files under a folder.",
    "Implement a trie in Rust with insertion, removal and search by prefix.",
    "Write a Python script that merges overlapping meetings read from a CSV file.",
    "Write a React component for a table that can be sorted and filtered.",
    "Implement a thread-safe bounded queue in Java without java.util.concurrent.",
    "Write a C function that decodes UTF-8 and reports where invalid bytes are.",
    "Write a Sudoku solver in Python that propagates constraints before it guesses.",
    "Implement a token-bucket rate limiter in TypeScript.",
    "Write k-means clustering with NumPy, and explain each step.",
    "Write a Python function that prints the differences between two nested dictionaries.",
]
MODULES = ["argparse", "calendar", "configparser", "difflib", "heapq", "pathlib", "shutil", "tarfile"]


class Kind(NamedTuple):
    questions: list[str]
    passages: list[str]  # for long prompts
    task: str  # to follow those


def _kinds(questions: list[str]) -> dict[str, Kind]:
    """Long prose is from Python's reference manual, and long code from its library."""
    members = (each for name in MODULES for each in vars(import_module(name)).values())
    functions = [each for each in members if inspect.isfunction(each) and each.__module__ in MODULES]
    kinds = {
        "prose": Kind(PROSE, list(topics.values()), "Explain the main ideas of this text to a beginner."),
        "code": Kind(CODE, list(map(inspect.getsource, functions)), "Review this code, and improve it."),
    }
    return kinds | {"file": Kind(questions, questions, "Answer the last question.")} if questions else kinds


class Texts:
    def __init__(self, kind: str, questions: list[str], seeds: random.Random) -> None:
        """The kind "mixed" takes all the others in turn. Nothing is used twice until all has been."""
        self._random = seeds
        kinds = [each for name, each in _kinds(questions).items() if kind in (name, "mixed")]
        self._kinds = itertools.cycle(
            [(self._shuffled(each.questions), self._shuffled(each.passages), each.task) for each in kinds]
        )

    def label(self) -> str:
        return f"{self._random.randrange(10**6)}."  # so that no two prompts share a prefix

    def question(self) -> str:
        questions, _, _ = next(self._kinds)
        return next(questions)

    def document(self, words: int) -> str:
        _, passages, task = next(self._kinds)
        lines = (line for passage in passages for line in passage.splitlines())
        taken = [self.label()]
        while words > 0:
            taken.append(next(lines))
            words -= len(taken[-1].split())
        return "\n".join([*taken, "", task])

    def _shuffled(self, texts: list[str]) -> "itertools.cycle[str]":
        return itertools.cycle(self._random.sample(texts, len(texts)))
