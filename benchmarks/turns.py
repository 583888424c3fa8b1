"""Starts contenders side by side, a process each, then times them one at a time.

An engine takes minutes to start and seconds to measure. A contender that fails loses only itself.
"""

import argparse
import fcntl
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from contenders import CONTENDERS, Contender, Workload, workload
from shapes import MODELS
from workloads import CONTEXTS, WORKLOADS

Result = dict[str, Any]
Measure = Callable[[str, Contender, Workload, argparse.Namespace], Iterator[Result]]


def parser(description: str | None, contenders: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), default=contenders)
    parser.add_argument("--model", choices=MODELS, default="qwen3-8b")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs, after one to warm up")
    parser.add_argument("--contexts", nargs="+", choices=CONTEXTS, default=[], help="to decode at")
    parser.add_argument("--profile", action="store_true", help="list fp8lora's decode kernels")
    parser.add_argument("--tiny", action="store_true", help="a trial on vLLM's CPU build")
    parser.add_argument("--output", type=Path, help="a JSON Lines file to append results to")
    parser.add_argument("--lock", type=Path, help="time only while holding this file's flock")
    parser.add_argument("--start-timeout", type=float, default=900, help="seconds for start-up")
    parser.add_argument("--result-timeout", type=float, default=300, help="seconds for a result")
    return parser


def seconds(work: Workload, function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """Wall-clock time, the device's work included, and what `function` returned."""
    synchronize = torch.get_device_module(work.device).synchronize
    synchronize()
    start = time.perf_counter()
    value = function(*arguments)
    synchronize()
    return time.perf_counter() - start, value


def _contend(name: str, measure: Measure, args: argparse.Namespace, parent: Connection) -> None:
    steps = [WORKLOADS[name.removesuffix("-stale")] for name in getattr(args, "workloads", ())]
    work = workload(args.tiny, args.model, [*steps, *map(CONTEXTS.get, args.contexts)])
    start_seconds, contender = seconds(work, CONTENDERS[name], work)
    contender.rollout.release()
    device = "cpu" if args.tiny else torch.cuda.get_device_name()
    facts = {"device": device, "torch": torch.__version__, "vllm": version("vllm")}
    parent.send({"benchmark": "start", "seconds": round(start_seconds), **facts})
    parent.recv()
    for result in measure(name, contender, work, args):
        parent.send(result)
    contender.rollout.close()
    parent.send({})


def run(measure: Measure, args: argparse.Namespace) -> list[Result]:
    results: list[Result] = []

    def record(name: str, result: Result) -> None:
        results.append({"contender": name, "model": args.model} | result)
        print(json.dumps(results[-1]), flush=True)
        if args.output:
            with args.output.open("a") as file:
                print(json.dumps(results[-1]), file=file)

    context, started, ready = multiprocessing.get_context("spawn"), {}, {}
    for name in dict.fromkeys(args.contenders):
        ours, theirs = context.Pipe()
        process = context.Process(target=_contend, args=(name, measure, args, theirs), name=name)
        process.start()
        theirs.close()
        started[name] = process, ours

    deadline = time.monotonic() + args.start_timeout
    for name, (process, pipe) in started.items():
        record(name, _receive(pipe, deadline - time.monotonic()))
        if "failed" in results[-1]:
            process.kill()
        else:
            ready[name] = process, pipe

    with open(args.lock or os.devnull, "a") as lock:
        if args.lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
        for name, (process, pipe) in ready.items():
            with suppress(BrokenPipeError):
                pipe.send("go")
            while result := _receive(pipe, args.result_timeout):
                record(name, result)
                if "failed" in result:
                    break
            process.kill()  # the quickest way to give the next contender its memory
            process.join()
    return results


def _receive(pipe: Connection, timeout: float) -> Result:
    """The contender's next result, which is empty when it has no more."""
    try:
        return pipe.recv() if pipe.poll(max(0.0, timeout)) else {"failed": "timed out"}
    except (EOFError, ConnectionResetError):
        return {"failed": "its process ended"}


def conclude(results: list[Result], comparisons: Sequence[tuple[Result, str, str]]) -> None:
    """Prints each (which results, their time's field, baseline) as speed-ups, and exits."""
    for wanted, field, baseline in comparisons:
        times = {r["contender"]: r[field] for r in results if wanted.items() <= r.items()}
        for name in times if baseline in times else ():
            print(f"{wanted}: {name} is {times[baseline] / times[name]:.2f}x {baseline}")
    sys.exit(any("failed" in result for result in results))
