"""Reads an answer as a value and a unit, and tells whether two are the same.

Whatever is not known to be a unit stays in the value, so a doubt never pays a wrong answer.
"""

import re
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple
from unicodedata import normalize

from fp8lora.rewards.math_judge import are_equal

MAX_CHARACTERS = 1000

# Each unit's spellings, less any plural. A letter, or mg, is a unit only inside \text{}.
_UNITS = {
    "m": "meter|metre",
    "cm": "centimet(?:er|re)",
    "mm": "millimet(?:er|re)",
    "km": "kilomet(?:er|re)",
    "in": "inch|inches",
    "ft": "foot|feet",
    "yd": "yard",
    "mi": "mile",
    "g": "gram",
    "kg": "kilogram",
    "mg": "milligram",
    "lb": "pound",
    "oz": "ounce",
    "l": "liter|litre",
    "ml": "millilit(?:er|re)",
    "s": "sec|second",
    "min": "minute",
    "h": "hr|hour",
    "deg": "degree",
    "%": "percent|per cent",
    "$": "dollar|usd",
    "€": "euro|eur",
    "sq": "square",
    "cu": "cubic",
    "am": r"a\.m",
    "pm": r"p\.m",
    "bce": r"b\.c",
}
_OTHER_UNITS = (
    "m/s|mph|kph|cent|day|week|month|year|unit|rad|radian|mol|gal|cup|ton|men"
    "|[kmg]?hz|[kmg]b|kwh?|kj|[km]pa|ev"
)
_SHORT_UNITS = [name for name in _UNITS if len(name) > 1 and name != "mg"]
_UNIT = f"(?i:(?:{'|'.join([*_UNITS.values(), *_SHORT_UNITS, _OTHER_UNITS])})s?)"
# "60 miles per hour" is no distance, though "5 hours per day" answers "how many hours?".
SPEED = r"(miles?|km|met(?:er|re)s?|feet) (?:per|an?) (?:(h)our|(s)econd)\b"
_NEEDED_UNITS = ("am", "pm", "bce")  # Without them the answer is another.
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6}
_SCALES |= {"crore": 10**7, "billion": 10**9, "bn": 10**9, "trillion": 10**12}
_SCALE = f"(?i:{'|'.join(_SCALES)})"
_FOREIGN_SCALES = {
    "thousand": r"тыс(?:яч[аи]?)?|tausend|mille|mila|tysi\w+|ribu|nghìn|हज\u093c?ार|[أآ]لا?ف",
    "million": r"миллион\w*|млн|mil[hijy][oõã]\w*|juta|triệu|مليون|ملايين",
    "billion": r"миллиард\w*|млрд|mrd|mil[ijy]ar\w*|tỷ|مليار",
    "lakh": "लाख",
    "crore": "करोड\u093c",
}
ASIAN_SCALES = "万萬亿億兆千百백천만억"
_PART = r"(?:third|(?:four|fif|six|\w+even|eigh|nin|ten|twelf|\w+teen|\w+tie|hundred|thousand)th)"
_CHANGES_VALUE = (
    rf"(?i:{_PART}s|per mille|half|halves"
    r"|tens|squared|cubed|factorial|pi|\w+illi?(?:on|ard)\w*|below zero"
    r"|and (?:a|one|two|three)[ -](?:half|third|quarter)s?|or (?:more|less|fewer)|at (?:least|most)"
    r"|grand(?! total)|mil|mio|mn)"
)
# What may follow a number and make it another, and all that may follow it and belong to it.
MODIFIER = f"{_SCALE}s?|{_CHANGES_VALUE}"
SUFFIX = f"{_UNIT}|{MODIFIER}"
CURRENCY = r"(?:\bUS)?\\?\$|[€£¥₹]|\b(?:USD|EUR|GBP|INR|JPY|CNY|CAD|AUD|CHF|Rs)(?![A-Za-z])\.?"
# Words that stand where a unit might.
_NO_UNIT = re.compile(
    rf"\b(?:{MODIFIER}|or|and|not|plus|minus|negative|below|zero|binary|octal"
    r"|sqrt|abcd|alpha|beta|gamma|delta|theta|lambda|sigma|omega|[eikxyzMB])\b"
    f"|[{ASIAN_SCALES}](?![米克瓦])"  # Before these, it is the "kilo" of a unit.
)

_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf)|boxed) ?\{([^{}]*)\}"
_NUMBER = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
_RATIONAL = re.compile(
    rf"([-+]?) ?(?:({_NUMBER})(?: ?/ ?({_NUMBER}))?|(\d*) ?\\frac\{{(\d+)\}}\{{(\d+)\}})", re.ASCII
)
_SUPERSCRIPTS = "[⁻⁰¹²³⁴-⁹]+"
_SYMBOLS = str.maketrans(
    dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\u2014\uff0d负", "-")
    | dict.fromkeys("\u00d7·", r"\times ")
    | {"÷": r"\div ", "\u2044": "/", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm "}
    | {"√": r"\sqrt", "°": r"^\circ ", "≤": r"\le ", "≥": r"\ge "}
)


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    start = int(f"0{whole}{fixed}")
    return rf"\frac{{{int(f'{start}{period}') - start}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _in_radians(match: re.Match[str]) -> str:
    degrees = r"([\d.]+) ?(?:\^ ?(?:\\circ|\{\\circ\})|\\degree|\\text\{ ?deg\w*\}|deg\w*)"
    return re.sub(degrees, r"(\1*\\pi/180)", match[0])


# Applied in order, these bring the spellings of one thing to one.
_SPELLINGS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Unicode becomes LaTeX.
    (_SUPERSCRIPTS, lambda match: "^{" + normalize("NFKC", match[0]) + "}"),
    ("[\uff10-\uff19]+", lambda match: normalize("NFKC", match[0])),
    ("[₀-₉]+", lambda match: "_{" + normalize("NFKC", match[0]) + "}"),
    ("[¼-¾⅐-⅞]", lambda match: f" {normalize('NFKC', match[0])}"),
    (r"[^\0-\x7f]", lambda match: match[0].translate(_SYMBOLS)),
    # Spacing, and the gaps in 1 000 000.
    (r"(?<=\d)(?:\{,\}|,\\!|\\,) ?(?=\d{3}(?!\d))", ""),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|bf|rm)(?![a-z])|\\color\{\w+\}|\\!", ""),
    (r"(?:(?<!\\)\\[ ,;:]|\\q?quad|[\s~])+", " "),
    (r"(?<![\w.^{])(?<!frac )\d{1,3}(?: \d{3})+(?![\d/])", lambda match: match[0].replace(" ", "")),
    # Fractions, mixed numbers and repeating decimals.
    (r"\\[dt]frac", r"\\frac"),
    (r"\\frac ?(\d|\\pi) ?", r"\\frac{\1}"),
    (r"(\\frac\{[^{}]*\}|\\overline|\\bar) ?(\d)", r"\1{\2}"),
    (r"(?<![\w.^/])(\d+) +(\d+)/(\d+)(?![\d.])", r"\1\\frac{\2}{\3}"),
    (r"(?<![\d.])(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}", _repeating),
    # Degrees are a unit, but for a sine's, and 5th is 5.
    (r"(?<![a-z])(?:sin|cos|tan|cot|sec|csc)(?![a-z])[^=,]*", _in_radians),
    (r"\^ ?(?:\\circ|\{\\circ\})(?= ?(?:[CF]|\\\w+\{ ?[CF]\})? ?$)|\\degree", r"\\text{deg}"),
    (r"(?<=\d)(?:\^?\{?(?:\\\w+\{)?(?:st|nd|rd|th)\}*)$", ""),
    # Powers and products, as they are typed.
    (r"(?<=[\d)])\*\*|(?<=[a-z])\*\*(?=\d)", "^"),
    (r"(?<![\\A-Za-z])((?:sqrt|sin|cos|tan|ln|log|exp)(?=\()|(?<=.)pi\b|pi(?=[*/^]))", r"\\\1"),
    (r"([_^])(-?\d+|[a-zA-Z])", r"\1{\2}"),
    (r"\\sqrt ?(?:(\d+)|\(([^()]*)\))", r"\\sqrt{\1\2}"),
    (r"\\varnothing", r"\\emptyset"),
    (r"(?<=\d) ?(?:x|\\text\{ ?x ?\}) ?(?=10\^)|(?<=\d) (?:x|times) (?=\d)", r" \\times "),
    # Words that belong to the value leave \text{}, and symbols of units enter it.
    (r"(?i)(?:\\text\{ ?)?\b(?:negative|minus) (?:\} ?)?(?=[\d$\\])", "-"),
    (r"\\text\{ ?(and|or) ?\}", r" \1 "),
    (rf"\\\w+\{{ ?({_SCALE})s?\b([^{{}}]*)\}}", r" \1\\text{\2}"),
    (r"\\mu ?(\\text\{|\\mathrm\{)", r"\1micro"),
    (r"(?<=\d) \\Omega$", r"\\text{ohm}"),
    (SPEED, r"\1/\2\3"),
    (r"^ ?\\approx", ""),
]
_COMPILED_SPELLINGS = [(re.compile(pattern), new) for pattern, new in _SPELLINGS]

_POWER = r"(?:\^\{-?\d\})?"
_WRITTEN_UNIT = r"\\(?:text\w*|mbox|mathrm) ?\{(?:[^{}\d\\^]|\\cdot|\\%|\^\{-?\d\})*\}"
_ONE_UNIT = rf"(?:{_WRITTEN_UNIT}|\\?%|(?<![A-Za-z\\]){_UNIT}(?:/[a-z]+)?(?![A-Za-z])\.?){_POWER}"
_LAST_UNIT = re.compile(rf"(?:/|\\cdot)? ?(?:{_ONE_UNIT}|(?<=deg\}}) ?[CF])$")
_LAST_NOUN = re.compile(r"(?<= )(?=[a-z]*[aeiou])[a-z]{4,}$")
_BEFORE_A_UNIT = re.compile(r"(?:[\d})%]|\\pi|\d.* [a-z]{2,}\.?)$")
_MONEY = re.compile(CURRENCY)

_NOT_WORDS = re.compile(
    r"\\(?:text|mbox|mathrm|operatorname|begin|end)\w*\s*\{[^{}]*\}|\\[a-zA-Z]+"
    r"|(?<![a-z])(?:sqrt|sin|cos|tan|log|exp|and)(?![a-z])"
)
_WORD = re.compile(
    r"(?<![\w^+*/(-])(?<!\+ )[^\W\d_]{3}(?! ?[+^])"  # But xyz + 1 is mathematics.
    r"|[^\W\d_]{4}|\b(?:[Ii][st]|[Ss]o|of)\b|[\u2e80-\ud7ff]"
)
_SIGN_OF_MATHEMATICS = re.compile(r"[\d\\^=+]|\b[a-z] ?[-/] ?[a-z]\b")
# A date, a version or a code, such as B12.
_LABEL = re.compile(r"\d+([-/.])\d+\1\d+|\d+-\d+|[A-Z]+\d\w*|0[xbo][\da-fA-F]+")
# Arithmetic would find false equals for a time, a date, another base, "1 2" or "1, 2, ...".
_ONLY_AS_WRITTEN = re.compile(
    r"\b\d\d?:[0-5]\d\b|:.*:|^\d+([-/.])\d+\1\d+$|[\d)]_|^[-\d.]+ \d|dots|\.\.|[a-z]'|\d\^\{T"
    r"|\b0[xbo][\da-fA-F]"
)
_TIMES = r"\*|\\(?:times|cdot|div)"
# Plain numbers, or fractions, with an operator between them. 1/2 and 1e-3 are numbers.
_UNDONE_SUM = re.compile(
    rf"(?=.*[\d)] ?(?:[-+]|{_TIMES}|/ ))(?:[-+/\d.,() ]|{_TIMES})+"
    rf"|(?=.*(?:[\d)}}] ?[-+]|\}} ?(?:{_TIMES})))(?:[-+/\d.,(){{}} ]|{_TIMES}|\\frac)+"
)
# SymPy would carry these out for the model.
_EXERCISE = re.compile(
    r"\\(?:int|lim|sum|prod|det|gcd|lcm|b?mod)(?![a-z])|\\frac\{d\}\{d[a-z]\}|\*\\pi/180\)"
)
# What parts the equations of a list, other than a comma.
_NEXT_EQUATION = re.compile(
    r"(?<=[\d})]) *(?:(?:[;\uff0c\uff1b]|(?:\\text\{ ?)?(?:and|or|或|和)(?: ?\})?"
    r"|\\(?:\\|q?quad|lor|vee| )) *)+(?=[a-z](?:_\{?\d\}?)? ?=)"
)
# The left side of an equation that is still to be solved for its one unknown, as 2x + 1 is.
_UNSOLVED = re.compile(
    r"(?=.*[-+^]|.*\d ?[a-z])(?!.*[a-z] ?[\d(])[-+*/^{}()\d. ]*([a-df-hj-z])(?:[-+*/^{}()\d. ]|\1)*"
)


class Quantity(NamedTuple):
    value: str
    unit: str


def is_mathematics(text: str) -> bool:
    if len(text) > MAX_CHARACTERS or _LABEL.fullmatch(text):
        return False
    value = _read(text).value
    return not has_words(value) and bool(_SIGN_OF_MATHEMATICS.search(re.sub(_TEXT, "", value)))


def is_number(text: str) -> bool:
    return _rational(_read(text).value) is not None


def has_words(text: str) -> bool:
    """To a parser, any word is a product of variables, and equal to its anagrams."""
    return bool(_WORD.search(_NOT_WORDS.sub(" ", text)))


def with_usual_scales(text: str) -> str:
    """Any other word after a number would pass for its unit."""
    for scale, words in _FOREIGN_SCALES.items():
        text = re.sub(rf"(?i)(\d\}}?\s?(?:\\text\{{ ?)?)(?:{words})(?!\w)", rf"\1{scale}", text)
    # "1 third" is a fraction, as "25 third graders" are not.
    return re.sub(rf"(?<![\d.,])1\}}?[ -]?(?:\\text\{{ ?)?{_PART}\b(?!-)", r"\g<0>s", text)


def as_plain_text(text: str) -> str:
    return re.sub(_TEXT, r"\1", text).replace("\\ ", " ")


def is_same_text(expected: str, given: str) -> bool:
    """But for letter case, spacing and the brackets around a choice."""

    def words(text: str) -> list[str]:
        text = as_plain_text(text).replace("\u2019", "'").strip(" .*\\")
        return re.sub(r"\A[(\[]?([A-Za-z])[)\]]\Z", r"\1", text).casefold().split()

    return words(expected) == words(given) != []


def is_same_quantity(expected: str, given: str) -> bool:
    """`expected` is mathematics."""
    given = _NEXT_EQUATION.sub(", ", given)
    sides = re.split(r"(?<![<>!])(?<!\\not)=", given)
    is_list = re.search(r",(?!\d{3})|\bor\b|\band\b", "=".join(sides[1:-1]))  # x = 1, y = 2
    if "=" not in expected and not is_list:
        if len(sides) == 2 and _UNSOLVED.fullmatch(sides[0]):
            return False
        given = sides[-1]
    if len(given) > MAX_CHARACTERS:
        return False
    want, got = _read(expected), _read(given, with_nouns=True)
    if want.unit != got.unit and ((want.unit and got.unit) or want.unit in _NEEDED_UNITS):
        return False
    if {want.unit, got.unit} == {"%", ""}:  # 50% is right for 0.5 and, as a unit, for 50.
        shares = (
            _scaled(value, Fraction(1, 100)) if unit else value for value, unit in (want, got)
        )
        if _is_same_value(*shares):
            return True
    return _is_same_value(want.value, got.value)


def _is_same_value(expected: str, given: str) -> bool:
    if len({re.sub(r"(?<!\d) | (?!\d)|^0(?=\d:)", "", text) for text in (expected, given)}) == 1:
        return True
    want, got = _rational(expected), _rational(given)
    if want is not None and got is not None:
        may_be_rounded = "." in expected + given and re.search("/|frac", expected + given)
        if want == got or not may_be_rounded:
            return want == got
    is_undone = want is not None and got is None and _UNDONE_SUM.fullmatch(given)
    if is_undone or (_EXERCISE.search(given) and not _EXERCISE.search(expected)):
        return False  # Or copying the question would pay.
    if not given or has_words(given) or any(map(_ONLY_AS_WRITTEN.search, (expected, given))):
        return False
    return are_equal(expected, given)


@lru_cache(maxsize=1024)  # A group shares its answer.
def _read(text: str, *, with_nouns: bool = False) -> Quantity:
    """`with_nouns` takes any last words for a unit, as in "5 red apples"."""
    for pattern, replacement in _COMPILED_SPELLINGS:
        text = pattern.sub(replacement, text)
    # Neither \textbf{5} nor an empty \text{} is a unit.
    text = re.sub(_TEXT, lambda m: m[1] if re.fullmatch(r"[-\d\s.,:$\\]*", m[1]) else m[0], text)
    text, unit = text.strip(), ""
    while last := _LAST_UNIT.search(text) or (with_nouns and _LAST_NOUN.search(text)):
        rest = text[: last.start()].strip()
        if _NO_UNIT.search(last[0]) or not _BEFORE_A_UNIT.search(rest):
            break
        text, unit = rest, f"{last[0]} {unit}"
    if money := _MONEY.search(text):
        text, unit = _MONEY.sub("", text).strip(), money[0]
    if scaled := re.fullmatch(rf"(.*[^a-z ]) *({_SCALE})s?", text):
        text = _scaled(scaled[1], _SCALES[scaled[2].lower()])
    return Quantity(re.sub(r"^\((-?[\d.]+)\)$", r"\1", text), _unit_name(unit))


def _unit_name(unit: str) -> str:
    def name(word: str) -> str:
        known = (key for key, forms in _UNITS.items() if re.fullmatch(f"(?:{forms})s?", word))
        return next(known, word.removesuffix("s") if word[2:] else word)

    unit = re.sub(r"\bM(?=(?:[A-Z][a-z]?|eV)\b)", "mega", unit)  # MW is not mW.
    unit = re.sub(r"\\[a-z]+", " ", unit).casefold().replace("mph", "mi/h").replace("kph", "km/h")
    words = re.findall(r"[ap]\.m|b\.c|per cent\b|/|[^\s\\{}^./]+", unit)
    names = list(map(name, words))
    if names[:1] in (["sq"], ["cu"]):
        names = [*names[1:], "2" if names[0] == "sq" else "3"]
    return "".join(names)


def _scaled(value: str, factor: Fraction | int) -> str:
    """A number stays a number, which needs no parser."""
    number = _rational(value)
    return f"({value}) * {factor}" if number is None else str(number * factor)


def _rational(text: str) -> Fraction | None:
    if not (match := _RATIONAL.fullmatch(text)):
        return None
    sign, top, bottom, whole, *fraction = (part.replace(",", "") for part in match.groups(""))
    top, bottom = (top, bottom or "1") if top else fraction
    if not Fraction(bottom):
        return None
    return int(f"{sign}1") * (int(whole or 0) + Fraction(top) / Fraction(bottom))
