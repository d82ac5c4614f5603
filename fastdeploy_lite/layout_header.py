"""Reads layout.h, so that what Python and the kernels must agree on is written only there."""

import re
from importlib.resources import files
from typing import NamedTuple

NUMBERS = {"uint8_t": "u1", "int32_t": "i4", "uint64_t": "u8", "float": "f4"}


class Field(NamedTuple):
    name: str
    kind: str  # NumPy's code for a number, or an earlier struct's name
    shape: tuple[int, ...]


def parse(source: str) -> tuple[dict[str, int], dict[str, list[Field]]]:
    """The constants and the structs. Other C++ is refused, since skipping it could shift a field."""
    constants: dict[str, int] = {}
    structs: dict[str, list[Field]] = {}
    kinds = dict(NUMBERS)
    code = re.sub(r"//.*|#pragma once|#include <stdint.h>", "", source)
    (rest,) = _match(r"namespace fd \{(.*)\}", code)
    while rest:
        declaration, rest = _match(r"([^{;]*(?:\{[^}]*\})?);(.*)", rest)
        if declaration.startswith("struct"):
            name, body = _match(r"struct (\w+) \{(.*);\s*\}", declaration)
            structs[name] = []
            for member in body.split(";"):
                kind, field, size = _match(rf"({'|'.join(kinds)}) (\w+)(?:\[(k\w+)\])?", member)
                structs[name].append(Field(field, kinds[kind], (constants[size],) if size else ()))
            kinds[name] = name
        elif declaration.startswith("enum"):
            scoped, name, body = _match(r"enum (class )?(\w+) : int32_t \{(.*)\}", declaration)
            value = -1
            for member in body.split(","):
                label, given = _match(r"(\w+)(?: = (-?\d+))?", member)
                value = int(given, 0) if given else value + 1
                constants[f"{name}::{label}" if scoped else label] = value
            kinds[name] = NUMBERS["int32_t"]
        else:
            name, given = _match(r"constexpr int (\w+) = (-?\d+)", declaration)
            constants[name] = int(given, 0)
    return constants, structs


def _match(pattern: str, code: str) -> tuple[str, ...]:
    match = re.fullmatch(pattern, code.strip(), re.DOTALL)
    if not match:
        raise ValueError(f"layout.h has C++ that Python cannot read: {code.strip()[:80]}")
    return match.groups("")


CONSTANTS, STRUCTS = parse(files("fastdeploy_lite").joinpath("layout.h").read_text("utf-8"))
