"""`GrammarCompiler`'s process, which is killed if a constraint is too slow to translate."""

import re
import resource
import sys
from multiprocessing.connection import Connection

import msgspec

from fastdeploy_lite.inter_communicator.lifeline import exit_with_parent
from fastdeploy_lite.model_executor.guided_decoding.grammar import Grammar
from fastdeploy_lite.model_executor.guided_decoding.readers.frames import load_xgrammar
from fastdeploy_lite.model_executor.guided_decoding.tables import Tables
from fastdeploy_lite.model_executor.guided_decoding.translation.grammars import to_tables
from fastdeploy_lite.request import Constraint

MEMORY_BYTES = 4 * 2**30
MOST_TABLE_BYTES = 32 * 2**20
RECURSION_LIMIT = 20_000  # for long chains of references
LIBRARY_PREFIX = re.compile(r"\[[\d:]+\] \S+: ")
TOO_LARGE = "it is too large to compile; simplify it"


def translate(constraint: Constraint) -> Tables | str:
    try:
        tables = to_tables(constraint)
        Grammar(tables)  # the engine must be able to do the same
    except (MemoryError, RecursionError):
        return TOO_LARGE
    except Exception as error:  # the constraint is the client's, and may be wrong in any way
        problem = f"{error} is missing" if isinstance(error, KeyError) else str(error) or type(error).__name__
        return " ".join(LIBRARY_PREFIX.sub("", problem).split())[:500]
    return tables if sum(map(len, tables.places)) <= MOST_TABLE_BYTES else TOO_LARGE


def main() -> None:
    """It echoes a greeting, takes a constraint, and sends its tables or its problem."""
    exit_with_parent()
    load_xgrammar(alone=True)
    link = Connection(int(sys.argv[1]))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    sys.setrecursionlimit(RECURSION_LIMIT)
    while True:
        link.send_bytes(link.recv_bytes())
        constraint = msgspec.msgpack.decode(link.recv_bytes(), type=Constraint)
        link.send_bytes(msgspec.msgpack.encode(translate(constraint)))


if __name__ == "__main__":
    main()
