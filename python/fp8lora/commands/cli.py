"""The `fp8lora` command."""

import argparse
import importlib
import logging
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import fp8lora
from fp8lora.guards.terminal import messages_above_bars, printable
from fp8lora.ops.backend import KERNELS

_COMMANDS = {
    "grpo": "Train an adapter by GRPO. With no --data, on a built-in task.",
    "sft": "Fine-tune on text, prompt/completion or chat rows.",
    "eval": "Compare an adapter with its base on held-out rows.",
    "chat": "Talk to an adapter or its base.",
    "quantize": "Write an FP8 copy of a model, one tensor at a time.",
    "export": "Merge an adapter into its base, as bf16 or FP8.",
    "doctor": "Check each kernel. With --model and a run's flags, say what memory it needs.",
}

# These are raised with a message that says what to do, which a traceback would bury.
_EXPLAINED = (ValueError, OSError, ModuleNotFoundError, FloatingPointError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


@contextmanager
def _plain_messages(command: str) -> Iterator[None]:
    """Any library's warnings and log lines may quote a file name or a key."""
    make_record, format_warning = logging.getLogRecordFactory(), warnings.formatwarning

    def make_plain_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        with suppress(TypeError, ValueError):  # A malformed call is for logging to report.
            text = record.getMessage()
            if not record.name.startswith("fp8lora"):  # transformers colours its own reports
                text = re.sub(r"\x1b\[[0-9;]*m", "", text)
            record.msg, record.args = printable(text), ()
        return record

    def format_plain_warning(message: Any, *args: Any, **kwargs: Any) -> str:
        return f"fp8lora {command}: warning: {printable(message)}\n"

    logging.setLogRecordFactory(make_plain_record)
    warnings.formatwarning = format_plain_warning
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)
        warnings.formatwarning = format_warning


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = _Parser(prog="fp8lora", description=fp8lora.__doc__)
    parser.add_argument("--version", action="version", version=f"fp8lora {fp8lora.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        # With no abbreviations, a new flag cannot break an old command line.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv[:1] == [name]:  # Importing a trainer takes seconds.
            module = importlib.import_module(f"fp8lora.commands.{name}")
            module.add_arguments(command)
            command.add_argument("--kernels", choices=KERNELS, help="what runs the FP8 ops")
            command.add_argument("--traceback", action="store_true", help="show an error's stack")
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}. See fp8lora {args.command} -h")
    if args.kernels:
        fp8lora.set_kernels(args.kernels)
    try:
        with _plain_messages(args.command), messages_above_bars():
            return module.run(args)
    except _EXPLAINED as error:
        if args.traceback:
            raise
        print(f"fp8lora {args.command}: error: {printable(error)}", file=sys.stderr)
        return 1
    except SystemExit as error:
        if error.code:
            raise
        print(f"fp8lora {args.command}: error: sys.exit() was called early", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"fp8lora {args.command}: interrupted", file=sys.stderr)
        return 130
