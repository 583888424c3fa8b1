"""Merge an adapter into its base, and write the result in bf16 or FP8."""

import argparse

from fp8lora.checkpoint import export_checkpoint
from fp8lora.commands.quantize import add_output_arguments
from fp8lora.guards.terminal import printable

_SCALINGS = ("block", "row", "tensor")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--adapter", help="a PEFT adapter; without one, the model is converted")
    parser.add_argument("--model", help="the base (default: the one that the adapter names)")
    add_output_arguments(parser)
    parser.add_argument(
        "--format", choices=("bf16", "fp8"), default="bf16", help="(default: %(default)s)"
    )
    parser.add_argument(
        "--scaling", choices=_SCALINGS, help="for fp8 (default: the base's own, or block)"
    )
    parser.add_argument(
        "--load-in-fp8",
        choices=(*_SCALINGS, "off"),
        help="round a bf16 base to FP8 before merging (default: as the adapter's folder records)",
    )


def run(args: argparse.Namespace) -> int:
    report = export_checkpoint(
        args.model,
        args.adapter,
        args.output_dir,
        args.format,
        load_in_fp8=False if args.load_in_fp8 == "off" else args.load_in_fp8,
        skip=args.skip,
        trust_remote_code=args.trust_remote_code,
        scaling=args.scaling,
        shard_bytes=args.shard_mib * 2**20,
        **({"block_size": args.block_size} if args.block_size else {}),
    )
    print(printable(f"{report}\nWrote {args.output_dir}"))
    return 0
