"""Finds the final answer in a text: after its thoughts, in its last box, or at the end of prose."""

import re
from typing import NamedTuple
from unicodedata import normalize

from fp8lora.data.chat.thoughts import without_thoughts
from fp8lora.rewards import quantities

# Any piece of a call or its result will do, since a call may be malformed or cut off.
_TOOL_USE = re.compile(
    r"<[|/\uff5c]{0,2}(?:\w+:)?tool[_\u2581](?:call|response|output)|\[(?:TOOL_[A-Z]+|ARGS)\]"
    r"|<\|(?:python_tag|action_start)\|>|<(?:function|parameter)=|<arg_value>|\bto=functions\."
    r"|\bcall:\w+\{|\{\s*[\"']name[\"']: ?[\"'][\w.-]+[\"'],\s*[\"'](?:arguments|parameters)[\"']"
)
_UNSEEN = re.compile(r"<\|\w+\|>|<turn\|>|[\u200b\u2060\ufeff]")  # Control tokens, empty spaces.

_BRACES = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]")
_BARE_BOX = re.compile(  # \boxed 5, up to the end of the mathematics.
    r"\\boxed(?![a-zA-Z]) ?(?![\s{]|[a-zA-Z]{2})([^$\n]{1,80}?)(?=\$|\\[)\]]|[,.]? [a-zA-Z]{2}|$)",
    re.MULTILINE,
)
_BLANK = re.compile(r"(?:[\s{}.]|\\[ ,;]|\\(?:text|q?quad|[lc]?dots|phantom\{\w*\}))*")
# What stands outside a box, and yet is part of its value.
_SIGN_BEFORE = re.compile(
    r"(?<![\w)}])(?:[-\u2212]|(?i:negative) )(?:\\?\$)*\\(?:boxed|fbox)\s*\{\Z"
)
_OPERATION_BEFORE = re.compile(  # The box is an operand, and so not the value.
    r"(?:\\(?:sqrt(?:\[\w+\])?|[dt]?frac(?:\{[^{}]*\})?|log|ln|sin|cos|tan) ?|[\^√])"
    r"[{(]?\\(?:boxed|fbox)\s*\{\Z"
)
_MODIFIER_AFTER = re.compile(
    rf"\}}(?:[ $*~]|\\[ ,;)\]]|\\text\w*\{{){{0,12}}({quantities.MODIFIER})(?![\w-])"
    r"|(?<=\d)\}(\^\{?-?\d+\}?|/\d+|[kMB]\b| ?\\pi\b| ?\\(?:times|cdot) ?10\^\{?-?\d+\}?)"
)
# What parts the boxes of one list, as in $x = \boxed{2}$ or $x = \boxed{3}$.
_NEXT_IN_LIST = re.compile(
    r"\}(?:[ $~]|\\[ ,;()]|\\q?quad)*(?:,|,? ?(?:\\text\{ ?)?(?:and|or)(?: ?\})?)"
    r"(?:[ $~]|\\[ ,;()]|\\q?quad)*(?:[a-z](?:_\d)? ?= ?)?\\(?:boxed|fbox)\s*\{"
)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_HASHED = re.compile(r"####(.*)")
_LEAD_IN = re.compile(  # \text{The answer is }7
    r"\A\\text\w*\{[^{}\d]*(?:\b(?:is|are|answer|about|approximately)|:|\([A-J]\))[\\ ]*\}"
    r"\s*(?=[-\d\\])",
    re.IGNORECASE,
)
_EMPHASIS = re.compile(
    r"(?<![A-Za-z])\\(?:mathbf|boldsymbol|bm|underline|textcolor\{\w+\})"
    r"\{((?:[^{}]|\{[^{}]*\})*)\}"
)
_DELIMITED = re.compile(  # A dollar before a digit is money, and closes nothing.
    r"\$\$([^$]+)\$\$|(?<!\\)\$((?:[^$\\\n]|\\.)+)\$(?!\d)"
    r"|\\[(\[]((?:(?!\\[(\[]).)+?)\\[)\]]",
    re.DOTALL,
)

# A word stands before something other than an operator, or the script has no spaces.
_SENTENCE = re.compile(r"(?<!\S)(?!and |or )[A-Za-z]{2,}:?\s+(?![-+*/=] )\S|[\u2e80-\ud7ff]")
_QUANTITY = re.compile(r"[\dπ¼-¾]|\\(?:pi|infty|d?frac|sqrt)")
_DISPLAY = re.compile(r"\\(?:begin|end)\{(?:align|equation|gather)\w*\*?\}|&(?==)")
_SPACE = "\0"  # Stands for one inside an expression, while prose is cut at the others.
_TUPLE_OR_UNIT = re.compile(r"[(\[]-?[\d./]+(?:, -?[\d./]+)+[)\]]|(?<=\\text)\{[^{}\d]*\}")
# What parts a number from its neighbours as a space does.
_SEPARATOR = re.compile(
    r"(\\[A-Za-z]+[.,:;]?)"  # Kept.
    r"|<<[^<>]*>>|</?[a-z]+>|(?<!\d)\*\*|\*\*(?!\d)|[`\"#~?]"  # GSM8K's notes, and markup.
    r"|\b[Ff]rom \S+ to\b"  # A change ends at its result, unlike the range "3 to 5".
    r"|(?<=\w)\u2014|(?<=[A-Za-z]{2})[.,:;]+|[.,:;](?=[A-Za-z]{2})"
    rf"|(?<=\d)-(?=(?:{quantities.MODIFIER})\b)"  # 5-million
    r"|(?<=\d)(?:-[a-z]{3,}|'s\b)|(?<=\w) ?/ ?(?!sqrt)[a-z]{3,}"  # 5-year-old, $5/day
    r"|[\u0400-\u1fff\u2018-\u2026→⇒≈]"
    rf"|(?![{quantities.ASIAN_SCALES}负])[\u2600-\U0001faff]"  # But for scales, and a minus.
)
_OPERATOR = (
    r"[-+*/^=<>±·\u00d7÷≠≤≥]|[<>!]=|\\(?:times|cdot|div|pm|[lgn]eq?)"
    r"|(?<=\d )(?:x|:|plus|minus|times|over|(?:divided|multiplied) by|mod|base|remainder|R"
    r"|(?:raised )?to(?: the(?: power(?: of)?)?)?|choose|out of|and(?= \d+/| [\d.]+$)|or(?= \d)"
    r"|(?:(?:year|week|day|hour|hr|minute|min|pound|lb|dollar)s?|feet|foot|ft)(?: and)?"
    r"(?= \d+ (?:month|day|hour|min|sec|ounce|oz|cents?\b|inch|in$)))(?= \$?\d)"
    r"|(?<=% )of(?= \$?\d)|(?<=[\d}] )or(?= [a-z][ \0]?=)"  # x = 3 or x = 5
)
# Words that say that the number after them is not itself the answer.
_BEFORE = (
    r"negative|minus|(?:(?:can)?not|never|\w+n't)(?: be| equal(?: to)?)?|than|at (?:least|most)"
    r"|^up to|(?<!left )over|under|above|below|between \S+ and|exce(?:eds|pt)|twice"
    r"|(?:half|root|square|cube) of|half|sqrt|log|ln|sin|cos|tan"
)
# It parts a number from its sign, or from such words.
_CURRENCY = rf"(?:{quantities.CURRENCY}|[A-Z]{{3}})"
# What, after a number and a space, is still the same expression.
_FACTOR = r"\\|\d+/\d|\d{3}\b|[π√¼-¾]|[kMBixyz](?![\w&'-])"
_EXPRESSION = re.compile(
    rf"(?:(?i:{_BEFORE}) (?:{_CURRENCY} )?|[-\u2212\u2013] ?{_CURRENCY} )*"  # -USD 5
    rf"\S+(?:(?: (?:{_OPERATOR}) (?:negative )?"  # 2 + 3
    rf"|(?<=[\d}}]) (?={_FACTOR})"  # 2 1/2
    # 5 million km
    rf"| (?!in |(?i:{_BEFORE}) \S*\d)(?=(?:{quantities.SUFFIX})(?![A-Za-z])))\S+)*"
)
# It ends in a question about its last number, or before the result.
_UNANSWERED = re.compile(r"[\d)}!] ?[?=][ ?$]*\Z")
# A number that is called the answer, and is not the start of a sum or a list.
_CLAIM = re.compile(
    r"[Aa]nswer(?: is:?|\**:\**) [*$]*-?[\d,./]*\d(?=[*$]*(?:\.\s|[ .*]*\n| \([a-z]))"
    r"|answer is:? [*$]*-?[\d,./]*\d(?=[*$]*,? (?!times|plus|minus|div|mul)[a-z]{3})"
)
# A letter that labels the only line, as in "B. Paris", or that is called the answer.
_CHOICE = re.compile(
    r"(?:\A(?=.*\Z)|(?i:answer(?: is:?|:))\s+)(?:(?i:option|choice) )?"
    r"\(?([A-J])(?:\)|\.(?!\S)| *$)(?! is )",
    re.MULTILINE,
)
_DENIAL = re.compile(r"(?:not|n't) [^.,\n]*\Z")
_ANY_CHOICE = re.compile(r"\b(?:[A-HJ]\b|I(?=[).]))")
_LOOSE_MINUS = re.compile(r"((?:=|\bis) [-\u2212]) (?=[$\d])")
_UNIT_LETTER = re.compile(r"(?<=\d) ([mgsL])\b(?!/)")


class Answer(NamedTuple):
    text: str
    is_marked: bool  # By a box, tags or ####. Otherwise it is all that follows the thoughts.
    as_written: str  # With any words or label that lead up to it.


def uses_a_tool(text: str) -> bool:
    return bool(_TOOL_USE.search(without_thoughts(text)))


def final_answer(text: str) -> Answer:
    text = quantities.with_usual_scales(normalize("NFC", _UNSEEN.sub("", without_thoughts(text))))
    tags = sorted(_TAGGED.finditer(text), key=lambda tag: bool(tag[1].strip()))
    if tags and tags[-1][1].strip():  # It overrules the boxes before it.
        text = text[tags[-1].start() :]
    marked = _boxed(text) or [tag[1] for tag in tags] or _hashed(text)
    answer = _EMPHASIS.sub(r"\1", (marked or [text])[-1]).strip().removesuffix(".")
    answer = _LEAD_IN.sub("", written := answer.removeprefix("**").removesuffix("**"))
    answer = re.sub(r"\A\\text\w*\{([^{}]*)\}\Z", r"\1", answer).strip()
    if delimited := _DELIMITED.fullmatch(answer):
        return Answer("".join(delimited.groups("")).strip(), True, written)
    return Answer(answer, bool(marked), written)


def stated_quantity(answer: Answer, *, wants_number: bool) -> str:
    """All of it, or the last expression if it is prose."""
    text = answer.text
    has_words, is_sentence = quantities.has_words(text), _SENTENCE.search(text)
    if not answer.is_marked:  # "1, 2, 3" is working if a number is wanted, and otherwise a set.
        return _last_expression(text) if has_words or is_sentence or wants_number else text
    if has_words and is_sentence:  # As "it is 7" is, but "speed + 1" is not.
        last = _last_expression(text)
        if re.findall(r"\d", last) == re.findall(r"\d", text):  # Unlike "5 or maybe 7".
            return last
    return text


def claimed_quantity(answer: Answer) -> str | None:
    """What unmarked prose last calls its answer, if it goes on after that."""
    claims = [] if answer.is_marked else list(_CLAIM.finditer(answer.text))
    if not claims or not re.search(r"\d", rest := answer.text[claims[-1].end() :]):
        return None
    return _last_expression(claims[-1][0] + re.split(r"[\d\n(]", rest, maxsplit=1)[0])


def stated_choice(answer: Answer) -> str | None:
    """The letter of a multiple choice, unless the text denies it or goes on to another."""
    text = re.sub(r"[*$]|\\[()[\]]", "", quantities.as_plain_text(answer.as_written))
    if not (choices := list(_CHOICE.finditer(text))):
        return None
    letter, (start, end) = choices[-1][1], choices[-1].span()
    is_alone = {letter}.issuperset(_ANY_CHOICE.findall(text, end))
    return letter if is_alone and not _DENIAL.search(text, max(start - 48, 0), start) else None


def _last_expression(prose: str) -> str:
    """The last number in `prose`, with all that bears on its value: signs, operators and units."""
    prose = _DELIMITED.sub(_kept_together, _DISPLAY.sub("", prose))
    line = next(filter(_QUANTITY.search, reversed(prose.splitlines())), "")
    if _UNANSWERED.search(line):
        return ""
    line = re.sub(quantities.SPEED, r"\1/\2\3", line)
    line = _TUPLE_OR_UNIT.sub(lambda match: match[0].replace(" ", _SPACE), line)
    line = " ".join(_SEPARATOR.sub(lambda match: match[1] or " ", line).split())
    line = _UNIT_LETTER.sub(r"\\text{\1}", _LOOSE_MINUS.sub(r"\1", line))
    last = next(filter(_QUANTITY.search, reversed(_EXPRESSION.findall(line))), "")
    last = last.replace(_SPACE, " ").lstrip("*_' ").rstrip("*_'$.,;:!?\\ ")
    opened = sum(map(last.count, "([{")) - sum(map(last.count, ")]}"))
    return last.lstrip("([{") if opened > 0 else last.rstrip(")]}.!") if opened else last


def _kept_together(delimited: re.Match[str]) -> str:
    content = "".join(delimited.groups(""))
    if delimited[2] and quantities.has_words(content):  # From one price to the next.
        return delimited[0]
    return _SPACE.join(content.split())


def _boxed(text: str) -> list[str]:
    """The content of the last box that has any, or of a list of boxes. One cut off is empty."""
    text = _BARE_BOX.sub(r"\\boxed{\1}", text)
    starts: list[int | None] = []
    last, has_box = slice(0, 0), False
    listed: list[str] = []
    for match in _BRACES.finditer(text):
        if match[0] == "}" and starts:
            start = starts.pop()
            if start is not None and not _BLANK.fullmatch(text, start, match.start()):
                if _NEXT_IN_LIST.fullmatch(text, last.stop, start):
                    listed.append(text[last])
                else:
                    listed.clear()
                last = slice(start, match.start())
        elif match[0] == "{":
            starts.append(None)
        elif len(match[0]) > 2:
            starts.append(match.end())
            has_box = True
    is_cut_off = any(start and last.stop < start < len(text) for start in starts)
    if is_cut_off or not text[last]:
        return [""] * has_box
    after = _MODIFIER_AFTER.match(text, last.stop)
    content = text[last] + ((after[2] or f" {after[1]}") if after else "")
    before = max(last.start - 48, 0), last.start
    if _OPERATION_BEFORE.search(text, *before):
        return [""]
    content = f"-({content})" if _SIGN_BEFORE.search(text, *before) else content
    return [", ".join(dict.fromkeys([*listed, content]))]


def _hashed(text: str) -> list[str]:
    """Markdown's headings begin with #### too, but hold words and have more text below."""
    end = len(text.rstrip())
    lines = _HASHED.finditer(text)
    return [
        line[1] for line in lines if line.end() >= end or quantities.is_mathematics(line[1].strip())
    ]
