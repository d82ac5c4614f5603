"""The shapes of a case whose value is no array or object."""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

from msgspec.structs import replace

from fastdeploy_lite.model_executor.guided_decoding.readers import numbers
from fastdeploy_lite.model_executor.guided_decoding.readers.strings import holds
from fastdeploy_lite.model_executor.guided_decoding.tables import Keyword, Number, Shape, Text, Words
from fastdeploy_lite.model_executor.guided_decoding.translation.case import Case
from fastdeploy_lite.model_executor.guided_decoding.translation.refusal import UnenforceableError
from fastdeploy_lite.model_executor.guided_decoding.translation.regex_automaton import text_shape
from fastdeploy_lite.model_executor.guided_decoding.translation.schema_rewriting import Document

KEYWORDS = {"null": [b"null"], "boolean": [b"true", b"false"]}


def scalar_shapes(case: Case, document: Document) -> list[Shape]:
    excluded = frozenset().union(*case.values("notEnum"))
    lists = case.values("enum")
    listed = frozenset.intersection(*lists) - excluded if lists else None
    if case.kind in KEYWORDS:
        allowed = set(KEYWORDS[case.kind]) - excluded if listed is None else listed
        return [Keyword(text) for text in KEYWORDS[case.kind] if text in allowed]
    kind, build = (str, _string) if case.kind == "string" else (int | float, _number)

    def own(values: frozenset[Any]) -> list[Any]:
        return sorted(value for value in values if isinstance(value, kind))

    if listed is None:
        shape = build(case, document, None, own(excluded))
    else:
        shape = build(case, document, values, []) if (values := own(listed)) else None
    return [shape] if shape else []


def _string(
    case: Case, document: Document, listed: list[str] | None, excluded: list[str]
) -> Words | Text | None:
    least, most = case.count_range("Length")
    non_patterns = case.values("notPattern")
    if excluded:
        non_patterns.append(f"^({'|'.join(map(re.escape, excluded))})$")
    try:
        text = text_shape(least, most, tuple(dict.fromkeys(case.values("pattern"))), tuple(non_patterns))
    except UnenforceableError as error:
        document.refuse("pattern", str(error))
        text = text_shape(least, most)
    if listed is None or text is None:
        return text
    words = tuple(word for word in listed if holds(text, word))
    return Words(words) if words else None


def _number(
    case: Case, document: Document, listed: list[float] | None, excluded: list[float]
) -> Number | None:
    is_integer = any("number" not in types for types in case.values("type"))
    steps = [Fraction(_exact(step)) for step in case.values("multipleOf")] + [Fraction(1)] * is_integer
    step = numbers.common_multiple(steps) if steps else None
    if step and any(step % Fraction(_exact(each)) == 0 for each in case.values("notMultipleOf")):
        return None
    shape = Number(
        low=max(_bounds(case, "minimum", 1, is_integer)),
        high=min(_bounds(case, "maximum", -1, is_integer)),
        step=numbers.as_decimal(step) if step else None,
        non_steps=tuple(map(_exact, case.values("notMultipleOf"))),
        excluded=tuple(excluded),
        has_point=not is_integer,
        has_exponent=not is_integer or (step == 1 and document.integers_have_exponents),
    )
    if listed is not None:
        if not (kept := [value for value in listed if numbers.fits(shape, _exact(value))]):
            return None
        has_point = not is_integer and any(isinstance(value, float) for value in kept)
        shape = replace(shape, listed=tuple(map(_exact, kept)), has_point=has_point)
    return shape if numbers.can_finish(shape, frozenset(), b"") else None


def _exact(number: float) -> Decimal:
    """As the schema wrote it, so that 0.07 is a multiple of 0.01."""
    return Decimal(repr(number))


def _bounds(case: Case, keyword: str, inward: int, is_integer: bool) -> Iterator[Decimal]:
    yield numbers.LARGEST.copy_sign(-inward)
    yield from map(_exact, case.values(keyword))
    for bound in case.values("exclusive" + keyword.title()):
        # A reader that rounds to a double must find it inside too.
        nearest = math.nextafter(bound, inward * math.inf)
        yield _exact(inward * (math.floor(inward * bound) + 1) if is_integer else nearest)
