"""The one loop that feeds a sampler. It plays episodes, each at its own pace.

An episode is a script: a generator that yields what it needs next, and returns its result. For a
`Turn`, it is sent the model's `Completion`. For a `Future`, it is resumed once that is done. For a
`Pause`, it is resumed between the sampler's steps, with only a few others.
"""

import itertools
import math
from collections import Counter
from collections.abc import Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from fp8lora.rollout.protocol import NOTHING_YET, Completion, Sampling, Stream, joined
from fp8lora.rollout.seeds import mixed


class Turn(NamedTuple):
    prompt: list[int]  # All that the model has read and written so far.
    sampling: Sampling


class Pause(NamedTuple):
    """Comes before milliseconds of Python. The sampler needs the interpreter to start each step, so
    a little such work hides behind one, but a whole batch's would leave the device idle."""

    tokens: int  # That work comes once in so many of the play's tokens.


Result = TypeVar("Result")
Script = Generator[Turn | Pause | Future[Any], Any, Result]


@dataclass(eq=False)
class Play:
    """A script, as far as it has come."""

    key: int
    script: Script[Any]
    seed: int | None = None
    patience: float = math.inf  # Seconds for which a round is held up while it waits.
    turn: Turn | None = None
    so_far: Completion = NOTHING_YET  # Of that turn, from earlier streams.
    earlier_tokens: int = 0  # Sampled in the turns before it.
    result: Any = None
    has_ended: bool = False

    @property
    def sampled_tokens(self) -> int:
        return self.earlier_tokens + len(self.so_far.token_ids)

    def extend(self, piece: Completion) -> None:
        assert self.turn
        self.so_far = joined(self.so_far, piece, self.turn.sampling)


class Driver:
    """Its plays outlast a stream: they keep their tokens, and what they wait for goes on."""

    _stream: Stream  # Only within `on`, as are the next three.
    _is_in_rounds: bool
    _seed: int
    _repeats: Counter[int]

    def __init__(self) -> None:
        self._keys = itertools.count()
        self._asking: dict[Any, Play] = {}
        self._paused: dict[Play, Pause] = {}  # The oldest first.
        self._waiting: set[Play] = set()
        self._woken: SimpleQueue[Play] = SimpleQueue()

    def __len__(self) -> int:
        """How many plays have not ended."""
        return len(self._asking) + len(self._paused) + len(self._waiting)

    @contextmanager
    def on(self, stream: Stream, seed: int) -> Iterator[None]:
        """Within it, turns are sampled from `stream`. `seed` is for plays that start."""
        self._stream, self._seed, self._repeats = stream, seed, Counter()
        self._is_in_rounds = getattr(stream, "is_in_rounds", False)
        for play in list(self._asking.values()):
            self._ask(play)
        self._wake()
        yield
        while self._paused:
            self._unpause()
        for key, piece in stream.interrupt().items() if self._asking else ():
            self._asking[key].extend(piece)

    def start(
        self, script: Script[Any], seed: int | None = None, patience: float = math.inf
    ) -> Play:
        """Its draws follow from the stream's seed and from `seed`, or else its first prompt."""
        own = None if seed is None else mixed(self._seed, seed)
        self._resume(play := Play(next(self._keys), script, own, patience), None)
        return play

    def advance(self) -> None:
        """Goes on until a turn has been sampled, or a play can be resumed."""
        if not self._has_waited() and self._asking:
            while not (turns := self._stream.step()) and self._woken.empty() and not self._paused:
                pass
            for key, piece in turns.items():
                self._asking[key].extend(piece)
                self._end_turn(self._asking[key])
        self._unpause()
        self._wake()

    def drop(self, play: Play) -> None:
        """Only between streams."""
        self._asking.pop(play.key, None)
        self._paused.pop(play, None)
        self._waiting.discard(play)
        play.script.close()

    def _has_waited(self) -> bool:
        """Whether a play was woken, in as long as sampling should wait for one."""
        # Rounds are whole batches, whose members must not depend on how fast their tools are.
        if self._paused or not self._waiting or (self._asking and not self._is_in_rounds):
            return False
        seconds = max(play.patience for play in self._waiting) if self._asking else math.inf
        try:
            self._woken.put(self._woken.get(timeout=None if seconds == math.inf else seconds))
        except Empty:
            return False
        return True

    def _wake(self) -> None:
        while not self._woken.empty():
            if (play := self._woken.get()) in self._waiting:
                self._waiting.remove(play)
                self._resume(play, None)

    def _unpause(self) -> None:
        """A step's share: two plays, or more if that is slower than turns can end."""
        tokens = len(self)
        for count, (play, pause) in enumerate(list(self._paused.items())):
            if count >= 2 and tokens <= 0:
                break
            tokens -= pause.tokens
            del self._paused[play]
            self._resume(play, None)

    def _resume(self, play: Play, answer: Completion | None) -> None:
        try:
            need = play.script.send(answer)
            # Nothing decodes between rounds, so a pause there has no use.
            while (isinstance(need, Future) and need.done()) or (
                isinstance(need, Pause) and self._is_in_rounds
            ):
                need = play.script.send(None)
        except StopIteration as end:
            play.result, play.has_ended = end.value, True
            return
        if isinstance(need, Future):
            self._waiting.add(play)
            need.add_done_callback(lambda _: self._woken.put(play))
        elif isinstance(need, Pause):
            self._paused[play] = need
        else:
            play.turn, self._asking[play.key] = need, play
            self._ask(play)

    def _ask(self, play: Play) -> None:
        assert play.turn
        (prompt, sampling), begun = play.turn, play.so_far.token_ids
        if play.seed is None:  # Whatever other prompts there are. Repeats of one are numbered.
            first = mixed(self._seed, *prompt)
            play.seed = mixed(first, self._repeats[first])
            self._repeats[first] += 1
        if begun:
            if not play.so_far.truncated or len(begun) == sampling.max_new_tokens:
                return self._end_turn(play)
            prompt = prompt + begun
            sampling = replace(sampling, max_new_tokens=sampling.max_new_tokens - len(begun))
        seed = mixed(play.seed, play.sampled_tokens) if play.sampled_tokens else play.seed
        self._stream.add(play.key, prompt, sampling, seed)

    def _end_turn(self, play: Play) -> None:
        del self._asking[play.key]
        completion, play.earlier_tokens, play.so_far = play.so_far, play.sampled_tokens, NOTHING_YET
        self._resume(play, completion)


def finish(script: Script[Result]) -> Result:
    """The result of a script that asks for no turn."""
    with closing(script):
        try:
            while isinstance(need := next(script), Future):
                wait([need])
        except StopIteration as end:
            return end.value
    raise TypeError("only a driver can sample a turn")


def generate(
    stream: Stream, prompts: list[list[int]], num_generations: int, sampling: Sampling, seed: int
) -> list[Completion]:
    """`Rollout.generate`, on an empty stream."""

    def one_turn(prompt: list[int]) -> Script[Completion]:
        return (yield Turn(prompt, sampling))

    with (driver := Driver()).on(stream, seed):
        plays = [driver.start(one_turn(p)) for p in prompts for _ in range(num_generations)]
        while driver:
            driver.advance()
    return [play.result for play in plays]
