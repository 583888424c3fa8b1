"""The `fp8lora` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import fp8lora

_COMMANDS = {
    "grpo": "Train an adapter by GRPO. With no --data, on a built-in task.",
    "sft": "Fine-tune on text, prompt/completion or chat rows.",
    "quantize": "Write an FP8 copy of a model, one tensor at a time.",
    "export": "Merge an adapter into its base, as bf16 or FP8.",
    "doctor": "Report versions and the active path, and check each kernel.",
}

# These are raised with a message that says what to do, which a traceback would bury.
_EXPLAINED = (ValueError, OSError, ModuleNotFoundError, FloatingPointError)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="fp8lora", description=fp8lora.__doc__)
    parser.add_argument("--version", action="version", version=f"fp8lora {fp8lora.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        # With no abbreviations, a new flag cannot break an old command line.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv[:1] == [name]:  # Importing a trainer takes seconds.
            module = importlib.import_module(f"fp8lora.commands.{name}")
            module.add_arguments(command)
            command.add_argument("--traceback", action="store_true", help="show an error's stack")
    args = parser.parse_args(argv)
    try:
        return module.run(args)
    except _EXPLAINED as error:
        if args.traceback:
            raise
        print(f"fp8lora {args.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"fp8lora {args.command}: interrupted", file=sys.stderr)
        return 130
