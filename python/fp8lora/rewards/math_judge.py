"""Whether two mathematical expressions are equal, within a time limit and from any thread.

A model may write 9^{9^{9^9}}, which nothing can interrupt. So the comparison runs in a process of
its own, which ends if it is too slow.
"""

import atexit
import json
import logging
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

logger = logging.getLogger(__name__)

MAX_SECONDS = 5.0


class MathJudge:
    def __init__(self, seconds: float = MAX_SECONDS) -> None:
        self._seconds, self._lock = seconds, threading.Lock()
        self._worker: subprocess.Popen[str] | None = None

    def are_equal(self, expected: str, given: str) -> bool:
        with self._lock:
            try:
                verdict = self._ask(json.dumps([expected, given]))
            except BaseException:
                self.close()  # Or its late reply would answer the next question.
                raise
            if not verdict:
                self.close()
                logger.warning(
                    "%.80r could not be compared with %.80r in %g s: it counts as wrong.",
                    *(given, expected, self._seconds),
                )
            return verdict.strip() == "1"

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.kill()
            with suppress(OSError):
                worker.communicate()

    def _ask(self, question: str) -> str:
        is_new = self._worker is None or self._worker.poll() is not None
        if is_new:
            self.close()
            script = Path(__file__).with_name("math_worker.py")
            self._worker = subprocess.Popen(
                [sys.executable, "-P", str(script), str(self._seconds)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,  # Ctrl-C is for the trainer to handle.
            )
        assert self._worker and self._worker.stdin and self._worker.stdout
        if is_new and not self._worker.stdout.readline():
            raise ModuleNotFoundError(
                "the LaTeX parser did not start. Try: pip install latex2sympy2-extended"
            )
        print(question, file=self._worker.stdin, flush=True)
        return self._worker.stdout.readline()


@lru_cache(maxsize=4096)  # A group's completions often agree.
def are_equal(expected: str, given: str) -> bool:
    return _judge(os.getpid()).are_equal(expected, given)


@cache
def _judge(process_id: int) -> MathJudge:
    """One for each process, since a fork must not share its parent's pipes."""
    judge = MathJudge()
    atexit.register(judge.close)
    return judge
