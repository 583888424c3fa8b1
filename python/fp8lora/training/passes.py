"""Splits a step's sequences into as few passes as fit, of sizes as even as they can be."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from fp8lora.runtime.scoring.batch import Sample

# A group that fits in a pass is split only if that repeats less than this share of a pass.
_CHEAP_PROMPT = 1 / 16
# Padding that a pass may have: this share of its real tokens, or this many if that is more.
_PADDING_SHARE, _PADDING_TOKENS = 0.5, 512
_OPEN = 16  # passes in which a piece looks for room, which keeps planning linear
# A prompt gets a pass of its own if that saves more than this share of a pass.
_COSTLY_REPEATS = 1 / 4
# The backward gives each completion a copy of its prompt's keys. So many take the room of a token.
_COPIED_KEYS = 16


class Stage(NamedTuple):
    """Passes, and the tokens that all their samples continue, if those are computed apart."""

    prefix: list[int]
    passes: list[list[int]]  # indices of samples
    largest_pass: int  # in tokens


class _Pass:
    def __init__(self, samples: Sequence[Sample], packed: bool) -> None:
        self._samples, self._packed = samples, packed
        self.members: list[int] = []
        self._latest: dict[int | None, Sample] = {}  # of each group
        self._real = self._longest = 0

    def add(self, indices: list[int]) -> None:
        """The samples are all of one group."""
        self._real, self._longest = self._sizes_with(indices)
        self._latest[self._samples[indices[0]].group] = self._samples[indices[-1]]
        self.members += indices

    def has_room(self, indices: list[int], max_tokens: int, max_sequences: int) -> bool:
        real, longest = self._sizes_with(indices)
        count = len(self.members) + len(indices)
        tokens = real if self._packed else count * longest
        little_padding = tokens - real <= max(_PADDING_SHARE * real, _PADDING_TOKENS)
        return count <= max_sequences and tokens <= max_tokens and little_padding

    @property
    def tokens(self) -> int:
        return self._real if self._packed else len(self.members) * self._longest

    def _sizes_with(self, indices: list[int]) -> tuple[int, int]:
        samples = [self._samples[index] for index in indices]
        real, previous = self._real, self._latest.get(samples[0].group)
        for sample in samples:
            own = sample.inputs - (sample.shared_with(previous) if self._packed else 0)
            if previous and not sample.has_prompt_of(previous):  # a branch: up to two segments
                own = max(own, 2 * sample.inputs // _COPIED_KEYS)
            real, previous = real + own, sample
        return real, max(self._longest, *(sample.inputs for sample in samples))


def plan_stages(
    samples: Sequence[Sample],
    max_tokens: int,
    max_sequences: int,
    *,
    packed: bool,
    longest_prefix: float,
    prefix_unit: int = 1,
) -> list[Stage]:
    """A group that would repeat a long prompt in several passes gets a stage to itself."""

    def plan(indices: list[int], prefix: list[int]) -> Stage:
        rests = [samples[index].after(len(prefix)) for index in indices]
        most = (
            min(max_sequences, max(1, _COPIED_KEYS * max_tokens // len(prefix)))
            if prefix
            else max_sequences
        )
        passes = _fill_passes(rests, max_tokens, most, packed)
        return Stage(prefix, [[indices[i] for i in p.members] for p in passes], passes[0].tokens)

    stages, others = [], []
    for members in _groups(samples, packed):
        group = [samples[index] for index in members]
        # A prompt's last token predicts, so it is each pass's.
        length = min(min(s.shared_with(group[0]), len(s.prompt) - 1) for s in group)
        prefix = group[0].prompt[: length - length % prefix_unit]
        may_pay = len(prefix) * (len(members) - 1) > _COSTLY_REPEATS * max_tokens
        repeats = (
            len(plan(members, []).passes) - 1 if may_pay and len(prefix) <= longest_prefix else 0
        )
        if repeats * len(prefix) > _COSTLY_REPEATS * max_tokens:
            stages.append(plan(members, prefix))
        else:
            others += members
    return stages + ([plan(sorted(others), [])] if others else [])


def plan_passes(
    samples: Sequence[Sample], max_tokens: int, max_sequences: int, *, packed: bool
) -> list[list[int]]:
    """Indices into `samples` for each pass. A sequence over `max_tokens` gets a pass to itself.

    The largest pass comes first, so that the later ones find their memory already allocated.
    """
    return [p.members for p in _fill_passes(samples, max_tokens, max_sequences, packed)]


def _fill_passes(
    samples: Sequence[Sample], max_tokens: int, max_sequences: int, packed: bool
) -> list[_Pass]:
    pieces = _pieces(samples, max_tokens, max_sequences, packed)

    def fill(tokens: int) -> list[_Pass]:
        passes: list[_Pass] = []
        for piece in pieces:
            room = (p for p in passes[-_OPEN:] if p.has_room(piece, tokens, max_sequences))
            if (chosen := next(room, None)) is None:
                passes.append(chosen := _Pass(samples, packed))
            chosen.add(piece)
        return passes

    fewest = len(fill(max_tokens))
    even = bisect_left(range(max_tokens), True, key=lambda tokens: len(fill(tokens)) <= fewest)
    return sorted(fill(even), key=lambda p: -p.tokens)


def _groups(samples: Sequence[Sample], packed: bool) -> list[list[int]]:
    """Those that can share their start. The longest come first, but branches go by their tokens."""
    groups: dict[tuple[bool, int], list[int]] = {}
    for index in sorted(range(len(samples)), key=lambda i: -samples[i].inputs):
        group = samples[index].group if packed else None
        groups.setdefault((group is None, index if group is None else group), []).append(index)
    for members in groups.values():
        if not all(samples[index].has_prompt_of(samples[members[0]]) for index in members):
            # Each then has most in common with the one before it.
            members.sort(key=lambda index: samples[index].prompt + samples[index].completion)
    return list(groups.values())


def _pieces(
    samples: Sequence[Sample], max_tokens: int, max_sequences: int, packed: bool
) -> list[list[int]]:
    """What is put into a pass as a whole, longest first. Packed groups stay next to each other."""
    pieces = []
    for members in _groups(samples, packed):
        is_costly = len(samples[members[0]].prompt) > _CHEAP_PROMPT * max_tokens
        fits = _Pass(samples, packed).has_room(members, max_tokens, max_sequences)
        stays_whole = fits and (is_costly or len(members) == max_sequences)
        pieces += [members] if stays_whole else [[index] for index in members]
    return pieces
