"""JSON numbers within bounds, as EBNF."""

import math
from decimal import Decimal
from fractions import Fraction
from functools import cache

from fastdeploy_lite.model_executor.guided_decoding import ebnf
from fastdeploy_lite.model_executor.guided_decoding.ebnf import Expression, Rules

# Digits are bounded, or a model could write them for ever. These cover 64-bit integers and doubles.
INTEGER = '"-"? ("0" | [1-9] [0-9]{0,19})'
NUMBER = f'{INTEGER} ("." [0-9]{{1,17}})? ([eE] [-+]? [0-9]{{1,2}})?'
MOST_DIGITS = 20
MOST_DIGITS_OF_MULTIPLES = 9
FRACTION_DIGITS = 9


def number_between(rules: Rules, low: float, high: float, *, whole: bool, step: int = 1) -> Expression:
    """Both bounds are included, and may be infinite. With a `step`, the number is a whole multiple of it."""
    if (low, high, step) == (-math.inf, math.inf, 1):
        return rules.share(INTEGER if whole else NUMBER)
    exact = [Decimal(repr(bound)) for bound in (low, high)]
    # Enough places to have values between the ends of a narrow range.
    places = 0 if whole else max(FRACTION_DIGITS, 3 - (exact[1] - exact[0] or exact[0]).adjusted())
    reach = (
        10 ** (MOST_DIGITS if step == 1 else MOST_DIGITS_OF_MULTIPLES) + int(max(0, low, -high))
    ) * 10**places - 1
    first = -reach if low == -math.inf else max(-reach, math.ceil(Fraction(exact[0]) * 10**places))
    last = reach if high == math.inf else min(reach, math.floor(Fraction(exact[1]) * 10**places))

    @cache
    def digits(least: str, most: str, before_point: int, remainder: int) -> Expression:
        """Digit strings from `least` to `most`. Zeros at the end of a fraction may be left out."""
        can_stop = before_point <= 0 and not least.strip("0") and not remainder
        tails: dict[str, ebnf.Ranges] = {}
        for digit in range(int(least[0]), int(most[0]) + 1) if least else ():
            rest = len(least) - 1
            if tail := digits(
                least[1:] if str(digit) == least[0] else "0" * rest,
                most[1:] if str(digit) == most[0] else "9" * rest,
                max(before_point - 1, -1),
                (10 * remainder + digit) % step,
            ):
                tails.setdefault(tail, []).append((48 + digit, 48 + digit))
        point = '"."' if before_point == 0 else ""
        options = [ebnf.sequence(point, ebnf.character_class(ranges), tail) for tail, ranges in tails.items()]
        return rules.share(ebnf.either([ebnf.EMPTY if can_stop else None, *options]))

    def magnitudes(least: int, most: int) -> Expression:
        options = []
        for size in range(places + 1, max(len(str(most)), places + 1) + 1):
            start, end = max(least, 10 ** (size - 1) if size > places + 1 else 0), min(most, 10**size - 1)
            if start <= end:
                options.append(digits(str(start).zfill(size), str(end).zfill(size), size - places, 0))
        return ebnf.either(options)

    return ebnf.either(
        [magnitudes(max(first, 0), last), ebnf.sequence('"-"', magnitudes(max(-last, 1), -first))]
    )
