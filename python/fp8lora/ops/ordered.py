"""Indexing with repeated rows, whose sums come out the same every time.

torch adds with atomics in `index_add` on a GPU, and in `index_put` on a CPU's threads.
"""

from torch import Tensor


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]`. The sums are its backward's."""
    return x[rows] if x.is_cuda else x.index_select(0, rows)


def sum_by_owner(x: Tensor, owners: Tensor, count: int) -> Tensor:
    """Row `i` of `count` is the sum of the rows of `x` whose owner is `i`."""
    zeros = x.new_zeros(count, *x.shape[1:])
    if x.is_cuda:
        return zeros.index_put((owners,), x, accumulate=True)
    return zeros.index_add(0, owners, x)
