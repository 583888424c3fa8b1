"""The process that compares expressions. It is started by path, so it imports none of fp8lora.

Each line of input is `[expected, given]` in LaTeX, and is answered by a line of 0 or 1.
math-verify's parser reads them. Its own comparison would find all small numbers equal.
"""

import json
import logging
import re
import signal
import sys
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, is_expr_of_only_symbols, latex2sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from sympy import And, Eq, FiniteSet, Interval, Matrix, Rational, Set, Tuple
from sympy.core.relational import Relational


def are_equal(expected: str, given: str) -> bool:
    try:
        want, got = _parse(expected), _parse(given)
        if _in_order(want) and isinstance(got, FiniteSet) and "\\{" not in given:
            got = Tuple(*(_in_order(got) or got._unsorted_args))  # 1, 2 for (1, 2)
        return _same(want, got)
    except Exception:  # The parser raises nothing narrower, and sympy almost anything.
        return False


@lru_cache(maxsize=1024)
def _parse(latex: str) -> Any:
    cases = latex.split(" or ")
    if cases[1:] and all(re.search(r"[<>]|\\[lg]e(?!ft)", case) for case in cases):
        return sympy.Union(*(_exact(_parse(case)).as_set() for case in cases))  # x < 2 or x > 3
    if re.search(r"[(\[]|\\\{", latex):  # (2,500) is a pair.
        latex = latex.replace(",", ", ")
    latex = re.sub(r"(?<=\d)e(?=[-+]?\d)", "E", latex)  # Or e would be Euler's number.
    # The parser takes numbers side by side for a mixed number, and so 2(3) for 5.
    latex = re.sub(r"(?<=\d) ?(?=[(\[{])|(?<=\)) ?(?=[\d(]|\\frac)", r" \\cdot ", latex)
    return latex2sympy(
        latex,
        is_real=True,
        normalization_config=NormalizationConfig(malformed_operators=True, nits=True, boxed="none"),
        conversion_config=ConversionConfig(lowercase_symbols=False),
    )


def _same(want: Any, got: Any) -> bool:
    want, got = _ends_of_chain(want), _ends_of_chain(got)
    if isinstance(got, Eq) and not isinstance(want, Eq):
        return _same(want, got.rhs)
    if isinstance(want, Eq) and is_expr_of_only_symbols(want.lhs):  # x = 5
        if not isinstance(got, Eq):
            return _same(want.rhs, got)
        if want.lhs == got.lhs:
            return _same(want.rhs, got.rhs)
    if isinstance(want, Relational | And) and isinstance(got, Set):
        return _same(_exact(want).as_set(), got)
    if isinstance(want, Set) and isinstance(got, Relational | And):
        is_point = _in_order(want) and not want.has(sympy.oo, -sympy.oo)  # (1, 2) may be one.
        return not is_point and _same(want, _exact(got).as_set())
    if isinstance(want, Relational) and isinstance(got, Relational):
        return _same_relation(want, got)
    if want.is_Matrix or got.is_Matrix:
        want, got = Matrix(want.doit()), Matrix(got.doit())
        return want.shape == got.shape and all(map(_same, want, got))
    if (first := _in_order(want)) and (second := _in_order(got)):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(want, Interval) and isinstance(got, Interval):
        return want.args[2:] == got.args[2:] and all(map(_same, want.args[:2], got.args[:2]))
    if any(isinstance(want, kind) and isinstance(got, kind) for kind in (FiniteSet, And)):
        matches = [[_same(a, b) for b in got.args] for a in want.args]
        return all(map(any, matches)) and all(map(any, zip(*matches, strict=True)))
    if isinstance(want, Set) and isinstance(got, Set):
        return bool(_exact(want).symmetric_difference(_exact(got)).is_empty)
    if isinstance(want, FiniteSet) or isinstance(got, FiniteSet):  # {5} for 5
        return _same(*(x if isinstance(x, FiniteSet) else FiniteSet(x) for x in (want, got)))
    return _is_rounding(want, got) or _is_rounding(got, want) or _same_value(want, got)


def _ends_of_chain(value: Any) -> Any:
    """x = 2 + 3 = 5 says that x = 5."""
    if isinstance(value, And) and all(isinstance(link, Eq) for link in value.args):
        return Eq(value._unsorted_args[0].lhs, value._unsorted_args[-1].rhs, evaluate=False)
    return value


def _in_order(value: Any) -> list[Any]:
    """The members of a tuple, or of x = 1, y = 2. The parser takes (1, 2) for an interval."""
    if isinstance(value, Interval) and value.left_open and value.right_open:
        return list(value.args[:2])
    if isinstance(value, FiniteSet):
        named = {str(member.lhs): member for member in value.args if isinstance(member, Eq)}
        return [named[name] for name in sorted(named)] if len(named) == len(value.args) else []
    return list(value) if isinstance(value, Tuple) else []


def _same_relation(want: Any, got: Any) -> bool:
    """One is a multiple of the other, and a positive one unless it has no direction."""
    want, got = (r.reversed if r.rel_op in (">", ">=") else r for r in (want, got))
    ratio = sympy.simplify(_exact(want.lhs - want.rhs) / _exact(got.lhs - got.rhs))
    is_allowed = ratio.is_positive or (ratio.is_negative and want.rel_op in ("==", "!="))
    return want.rel_op == got.rel_op and ratio.is_number and bool(is_allowed)


def _same_value(want: Any, got: Any) -> bool:
    want, got = _exact(want), _exact(got)
    if want == got:
        return not want.has(sympy.nan, sympy.zoo)
    difference = want - got
    # Most answers are wrong, and one point shows it far sooner than simplifying does.
    symbols = sorted(difference.free_symbols, key=str)
    point = {symbol: Rational(17 + 6 * index, 13) for index, symbol in enumerate(symbols)}
    with suppress(sympy.PrecisionExhausted):
        if (value := difference.subs(point).evalf(strict=True)).is_Float and value:
            return False
    return bool(sympy.simplify(difference) == 0)


def _is_rounding(decimal: Any, other: Any) -> bool:
    """Whether `decimal` is a number that no decimal can hold, rounded to enough digits."""
    if not decimal.has(sympy.Float) or other.has(sympy.Float):
        return False
    written, value = _exact(decimal), _exact(other)
    if not (_is_finite_decimal(written) and value.is_number) or _is_finite_decimal(value):
        return False
    _, digits, exponent = (Decimal(written.p) / written.q).normalize().as_tuple()
    is_long = len(digits) >= 6 or (len(digits) == 5 and exponent == -6)  # 0.083333
    # A float's last digit may be off.
    reach = max(Rational(10) ** exponent / 2, abs(written) / 10**15)
    return is_long and bool(abs(written - value).evalf(30) <= reach)


def _is_finite_decimal(value: Any) -> bool:
    return bool(value.is_Rational) and pow(10, value.q.bit_length(), value.q) == 0


def _exact(value: Any) -> Any:
    """With each decimal as the fraction that it spells, and i as the imaginary unit."""
    exact = {number: Rational(str(number)) for number in value.atoms(sympy.Float)}
    return value.xreplace(exact | {sympy.Symbol("i", real=True): sympy.I}).doit()


def main(seconds: float) -> None:
    logging.disable()
    replies, sys.stdout = sys.stdout, sys.stderr
    _same(_parse(r"\frac{1}{2}"), _parse("x"))  # The parser builds its tables on first use.
    print("ready", file=replies, flush=True)
    # With no handler, the signal also ends a computation that never leaves C code.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time: a busy machine changes no reward.
        verdict = are_equal(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(int(verdict), file=replies, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
