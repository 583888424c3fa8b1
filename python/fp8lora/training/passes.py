"""Splits a step's sequences into as few passes as fit, of sizes as even as they can be."""

from bisect import bisect_left
from collections.abc import Sequence

from fp8lora.runtime.scoring.batch import Sample

# A group that fits in a pass is split only if that repeats less than this share of a pass.
_CHEAP_PROMPT = 1 / 16
# Padding that a pass may have: this share of its real tokens, or this many if that is more.
_PADDING_SHARE, _PADDING_TOKENS = 0.5, 512
_OPEN = 16  # passes in which a piece looks for room, which keeps planning linear


class _Pass:
    def __init__(self, samples: Sequence[Sample], packed: bool) -> None:
        self._samples, self._packed = samples, packed
        self.members: list[int] = []
        self._groups: set[int | None] = set()
        self._real = self._longest = 0

    def add(self, indices: list[int]) -> None:
        """The samples are all of one group."""
        self._real, self._longest = self._sizes_with(indices)
        self._groups.add(self._samples[indices[0]].group)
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
        first, lengths = self._samples[indices[0]], [self._samples[i].inputs for i in indices]
        real = self._real + sum(lengths)
        if self._packed and first.group is not None:
            real -= len(first.prompt) * (len(indices) - (first.group not in self._groups))
        return real, max(self._longest, *lengths)


def plan_passes(
    samples: Sequence[Sample], max_tokens: int, max_sequences: int, *, packed: bool
) -> list[list[int]]:
    """Indices into `samples` for each pass. A sequence over `max_tokens` gets a pass to itself.

    The largest pass comes first, so that the later ones find their memory already allocated.
    """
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
    return [p.members for p in sorted(fill(even), key=lambda p: -p.tokens)]


def _pieces(
    samples: Sequence[Sample], max_tokens: int, max_sequences: int, packed: bool
) -> list[list[int]]:
    """What is put into a pass as a whole, longest first. Packed groups stay next to each other."""
    groups: dict[tuple[bool, int], list[int]] = {}
    for index in sorted(range(len(samples)), key=lambda i: -samples[i].inputs):
        group = samples[index].group if packed else None
        groups.setdefault((group is None, index if group is None else group), []).append(index)
    pieces = []
    for members in groups.values():
        is_costly = len(samples[members[0]].prompt) > _CHEAP_PROMPT * max_tokens
        fits = _Pass(samples, packed).has_room(members, max_tokens, max_sequences)
        stays_whole = fits and (is_costly or len(members) == max_sequences)
        pieces += [members] if stays_whole else [[index] for index in members]
    return pieces
