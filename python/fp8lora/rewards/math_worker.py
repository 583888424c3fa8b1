"""The process in which math-verify runs. It is started by path, so it imports none of fp8lora.

Each line of input is `[expected, given]` in LaTeX, and is answered by a line of 0 or 1.
"""

import faulthandler
import json
import logging
import os
import sys


def main(seconds: float) -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    def are_equal(*pair: str) -> bool:
        config = [LatexExtractionConfig()]
        sides = (
            parse(f"\\boxed{{{side}}}", config, extraction_mode="first_match", parsing_timeout=None)
            for side in pair
        )
        return verify(*sides, timeout_seconds=None)

    logging.disable()
    replies, sys.stdout = sys.stdout, sys.stderr
    are_equal(r"\frac{1}{2}", "x")  # The parser builds its tables on first use.
    print("ready", file=replies, flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            # Unlike a signal handler, this also ends a computation that never leaves C code.
            faulthandler.dump_traceback_later(seconds, file=nowhere, exit=True)
            verdict = are_equal(*json.loads(line))
            faulthandler.cancel_dump_traceback_later()
            print(int(verdict), file=replies, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
