"""Whether the start of a JSON number can still become one of a shape's values, in any spelling."""

import math
import re
import sys
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

from fastdeploy_lite.model_executor.guided_decoding.tables import Number

# Digits are bounded, or a model could write them for ever. These cover 128-bit integers and every double.
MOST_DIGITS = 40
EXACT_DIGITS = 15  # that a double keeps, so that a multiple is still one when it is read
LARGEST, SMALLEST = Decimal(repr(sys.float_info.max)), Decimal("5e-324")
DIGITS = [b"%d" % digit for digit in range(10)]
START = re.compile(rb"(-?)(?:(0|[1-9]\d*)(\.\d*)?(?:(?<=\d)([eE])([-+]?)(\d{0,3}))?)?")
SPARE_TRIES = 8


def as_decimal(fraction: Fraction) -> Decimal:
    places = fraction.denominator.bit_length()
    return Decimal(f"{fraction * 10**places}e-{places}")


def common_multiple(steps: list[Fraction]) -> Fraction:
    return Fraction(
        math.lcm(*(step.numerator for step in steps)), math.gcd(*(step.denominator for step in steps))
    )


def value_of(text: bytes) -> float:
    """As a client reads it."""
    return int(text) if text.lstrip(b"-").isdigit() else float(text)


def fits(shape: Number, value: Decimal) -> bool:
    return (
        shape.low <= value <= shape.high
        and not (value and value.copy_abs() < SMALLEST)
        and (not shape.step or _divides(shape.step, value))
        and not any(_divides(step, each) for step in shape.non_steps for each in (value, _as_read(value)))
        and (not shape.listed or value in shape.listed)
    )


def is_finished(shape: Number, excluded: frozenset[Any], text: bytes) -> bool:
    """For a text that `can_finish`."""
    return text[-1:].isdigit() and _is_valid(shape, excluded, Decimal(text.decode()))


def can_finish(shape: Number, excluded: frozenset[Any], text: bytes) -> bool:
    if not (parts := START.fullmatch(text)):
        return False
    sign, whole, fraction, marker, exponent_sign, exponent = parts.groups(b"")
    digits = whole + fraction[1:]
    spare = MOST_DIGITS - len(digits)
    if shape.step and shape.has_point:
        spare = min(spare, EXACT_DIGITS - len(digits.lstrip(b"0")))
    if spare < (fraction == b".") or (fraction and not shape.has_point):
        return False
    if marker and not (shape.has_exponent and (shape.has_point or exponent_sign != b"-")):
        return False
    if is_finished(shape, excluded, text):
        return True
    if not digits:
        return any(can_finish(shape, excluded, text + more) for more in DIGITS + [b"-"] * (not sign))
    if marker:
        values = _powers(shape, (sign + whole + fraction).decode(), exponent_sign, exponent)
    elif int(digits):
        values = _continuations(shape, -1 if sign else 1, int(digits), spare, len(excluded))
    else:
        longer = (text + b"." * (not fraction) + more for more in DIGITS[1:])
        if any(can_finish(shape, excluded, each) for each in longer):
            return True
        values = iter([Decimal(0)])
    return any(_is_valid(shape, excluded, value) for value in values)


def _as_read(value: Decimal) -> Decimal:
    return Decimal(repr(float(value)))


def _divides(step: Decimal, value: Decimal) -> bool:
    (top, bottom), (step_top, step_bottom) = value.as_integer_ratio(), _ratio(step)
    return top * step_bottom % (bottom * step_top) == 0


_ratio = lru_cache(256)(Decimal.as_integer_ratio)


def _is_valid(shape: Number, excluded: frozenset[Any], value: Decimal) -> bool:
    if not fits(shape, value):
        return False
    rivals = (excluded, shape.excluded) if excluded or shape.excluded else ()
    return not any(value in each or float(value) in each for each in rivals)


def _magnitudes(shape: Number, sign: int) -> tuple[Decimal, Decimal]:
    low, high = (shape.low, shape.high) if sign > 0 else (shape.high.copy_negate(), shape.low.copy_negate())
    return max(low, shape.step or SMALLEST), high


def _powers(shape: Number, mantissa: str, sign: bytes, digits: bytes) -> Iterator[Decimal]:
    """The mantissa with each exponent that starts like this and is near the bounds."""
    value = Decimal(mantissa)
    if not value:
        yield value
        return
    low, high = _magnitudes(shape, -1 if value < 0 else 1)
    lowest = 0 if not shape.has_point or sign == b"+" or (digits and not sign) else -999
    highest = min(0 if sign == b"-" else 999, high.adjusted() - value.adjusted())
    for power in range(highest, max(lowest, low.adjusted() - value.adjusted()) - 1, -1):
        if any((b"%0*d" % (width, abs(power))).startswith(digits) for width in (1, 2, 3)):
            yield Decimal(f"{mantissa}e{power}")


def _continuations(shape: Number, sign: int, start: int, spare: int, excluded: int) -> Iterator[Decimal]:
    """Values that begin with the digits of `start` and have at most `spare` more: enough of them, at each
    power of ten, that one is valid if any is."""
    if shape.listed:
        head = tuple(map(int, str(start)))
        for value in shape.listed:
            digits, whole_digits = value.as_tuple().digits + (0,) * len(head), value.adjusted() + 1
            if digits[: len(head)] == head and (value < 0) == (sign < 0):
                yield from [value] * (shape.has_point or whole_digits >= len(head))
        return
    low, high = _magnitudes(shape, sign)
    size, tries = len(str(start)) - 1, excluded + len(shape.excluded) + SPARE_TRIES
    first_power = low.adjusted() - size if shape.has_point else max(low.adjusted() - size, 0)
    last_power = high.adjusted() - size if shape.has_exponent else min(high.adjusted() - size, spare)
    powers = range(first_power, last_power + 1) if low <= high else ()
    for power in sorted(powers, key=abs):
        scale = Fraction(10) ** power
        grid = common_multiple([scale / 10**spare, *([Fraction(shape.step)] if shape.step else [])])
        first = math.ceil(max(start * scale, Fraction(low)) / grid)
        last = min(math.ceil((start + 1) * scale / grid) - 1, math.floor(Fraction(high) / grid))
        # Spread out, since neighbours may be one double, and in pairs, since one may be a forbidden multiple.
        for index in range(first, last + 1, max((last - first) // tries, 1)):
            yield from (as_decimal(sign * each * grid) for each in {index, min(index + 1, last)})
