"""Each family of models marks its thoughts in its own way. Here they all become `<think>` tags."""

import re

THINK_TAGS = ("<think>", "</think>")

_OPENING = re.compile(
    r"<\w+:think>|\[THINK\]|\u25c1think\u25b7|<\|START_THINKING\|>|<\|channel>(?:thought\n?)?"
)
_CLOSING = re.compile(r"</\w+:think>|\[/THINK\]|\u25c1/think\u25b7|<\|END_THINKING\|>|<channel\|>")
# For gpt-oss, Muse and Inkling, a thought is a message of its own, and ends as any other does.
_MESSAGE = re.compile(
    r"(?:<\|channel\|>analysis(?:<\|message\|>)?| ?to=self<\|message\|>|<\|content_thinking\|>)"
    r"(.*?)(<\|(?:end|eom|end_message)\|>|(?=<\|channel\|>final)|\Z)",
    re.DOTALL,
)
_HEADER = re.compile(
    r"<\|start\|>assistant|<\|channel\|>final(?:<\|message\|>)?| ?to=user<\|message\|>"
)
# Reward functions get these as they were written, since a prompt may have asked for them.
_SPELLED_START = re.compile(r"<(?:think|thinking|thought|\|begin_of_thought\|)>")
_SPELLED_END = re.compile(r"<(?:/think|/thinking|/thought|\|end_of_thought\|)>")


def with_think_tags(text: str) -> str:
    """`text` was decoded with its special tokens. A thought that never ends stays open."""

    def tagged(thought: re.Match[str]) -> str:
        is_closed = thought[2] or thought.end() < len(thought.string)
        return f"<think>{thought[1]}{'</think>' if is_closed else ''}"

    text = _HEADER.sub("", _MESSAGE.sub(tagged, text))
    return _CLOSING.sub("</think>", _OPENING.sub("<think>", text))


def is_still_thinking(prompt_end: str, completion: str) -> bool:
    """Whether thoughts that the completion opened, or the prompt's last words did, never close."""
    is_open = with_think_tags(prompt_end).rstrip().endswith("<think>")
    text = with_think_tags(prompt_end + completion if is_open else completion)
    return text.rfind("<think>") > text.rfind("</think>")


def without_thoughts(text: str) -> str:
    """What follows the last thought. The prompt may have opened it."""
    text = _SPELLED_END.split(with_think_tags(text))[-1]
    return _SPELLED_START.split(text)[0]
