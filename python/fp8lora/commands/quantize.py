"""Write an FP8 copy of a checkpoint, one tensor at a time."""

import argparse

from fp8lora.checkpoint import quantize_checkpoint
from fp8lora.guards.device import usable_device
from fp8lora.guards.terminal import printable


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    """The options that `quantize` and `export` share."""
    parser.add_argument(
        "--output-dir", "--output", "-o", required=True, help="a new or empty directory"
    )
    parser.add_argument(
        "--block-size",
        type=int,
        nargs=2,
        metavar=("ROWS", "COLUMNS"),
        help="for block scaling (default: 128 128)",
    )
    parser.add_argument(
        "--skip", nargs="+", default=(), metavar="NAME", help="keep layers so named out of FP8"
    )
    parser.add_argument(
        "--shard-mib", type=int, default=1024, help="size of an output file (default: %(default)s)"
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the model's own modelling code"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a directory or a Hub name")
    add_output_arguments(parser)
    parser.add_argument(
        "--scaling",
        choices=("block", "row", "tensor"),
        default="block",
        help="what shares one scale (default: %(default)s)",
    )
    parser.add_argument("--device", help="where to quantize (default: the GPU, if there is one)")


def run(args: argparse.Namespace) -> int:
    report = quantize_checkpoint(
        args.model,
        args.output_dir,
        args.scaling,
        block_size=args.block_size or (128, 128),
        skip=args.skip,
        device=str(usable_device(args.device)),
        shard_bytes=args.shard_mib * 2**20,
        trust_remote_code=args.trust_remote_code,
    )
    print(printable(f"{report}\nWrote {args.output_dir}"))
    return 0
