"""Times GPU work with neither launch overhead nor a warm L2."""

import random
import statistics
from collections.abc import Callable

import torch

L2_BYTES = 50 * 2**20


def copies_to_outgrow_l2(bytes_read: int) -> int:
    return min(32, max(2, -(-4 * L2_BYTES // bytes_read)))


def microseconds(
    contenders: dict[str, Callable[[int], object]], copies: int, rounds: int = 11
) -> dict[str, float]:
    """The median time of `contender(copy)`, in a CUDA graph that walks over copies of its inputs.

    Contenders take turns in shuffled order, since each inherits the clocks that the last one left.
    """
    calls = copies * -(-8 // copies)
    graphs, pool = {}, torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):
        for name, run in contenders.items():
            run(0)
            graphs[name] = graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool)
            for call in range(calls):
                run(call % copies)
            graph.capture_end()
    torch.cuda.synchronize()

    times: dict[str, list[float]] = {name: [] for name in graphs}
    for turn in range(1 + rounds):
        for name, graph in random.Random(turn).sample(list(graphs.items()), len(graphs)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(200_000)  # the graph is queued by the time that the clock starts
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(1000 * start.elapsed_time(end) / calls)
    del graphs, graph
    torch.cuda.empty_cache()
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


_streams: list[torch.cuda.Stream] = []


def _side_stream() -> torch.cuda.Stream:
    """Always the same one: cuBLAS keeps a workspace for each stream."""
    if not _streams:
        _streams.append(torch.cuda.Stream())
    return _streams[0]


def copy_bandwidth() -> float:
    """Bytes a microsecond, read plus written, of a large device-to-device copy."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    # In a graph, `copy_` goes to the slower copy engine.
    time = microseconds({"copy": lambda _: torch.neg(source, out=target)}, 1)["copy"]
    return 2 * source.nbytes / time


def print_table(title: str, rows: dict[str, dict[str, float]], digits: int = 1) -> None:
    columns = list(next(iter(rows.values())))
    print(f"\n| {title} | " + " | ".join(columns) + " |\n" + "|---" * (len(columns) + 1) + "|")
    for name, row in rows.items():
        cells = " | ".join(f"{row[column]:.{digits}f}" for column in columns)
        print(f"| {name} | {cells} |", flush=True)
