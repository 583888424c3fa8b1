import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.ops.attention.choose_blocks import Blocks, choose_blocks, reference


def paged_case(device, lengths, heads, dim, block, draw=torch.randn):
    """A query for every few tokens of each sequence, and keys in shuffled pages."""
    most = max(lengths) // block
    table = torch.randperm(len(lengths) * (max(lengths) // 16 + 1)).int().view(len(lengths), -1)
    keys = draw(table.numel(), 16, 2, dim).to(device, torch.bfloat16)[:, :, 1]
    places = [(i, n - 1 - back) for i, n in enumerate(lengths) for back in range(0, n, 1 + n // 40)]
    queries = draw(len(places), heads, dim).to(device, torch.bfloat16)
    sequences, positions = torch.tensor(places, device=device).t()
    return queries, sequences, positions, Blocks(keys, table.to(device), block, most), block


def whole_numbers(*shape):
    """Their scores are exact in any arithmetic, and often tie."""
    return torch.randint(-2, 3, shape)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=3), st.integers(1, 5), st.integers(1, 6))
def test_the_reference_against_its_definition(lengths, block, budget):
    queries, sequences, positions, blocks, _ = case = paged_case(
        "cpu", lengths, 2, 8, block, whole_numbers
    )
    for query, sequence, position, seen, count in zip(
        queries, sequences, positions.tolist(), *reference(*case, budget), strict=True
    ):
        whole = (position + 1) // block
        keys = blocks.keys[blocks.page_table[sequence]].flatten(0, 1)[block - 1 :: block]
        scores = (query.float() @ keys.float().t()).relu().sum(0).tolist()
        best = {whole, *sorted(range(whole), key=scores.__getitem__, reverse=True)[:budget]}
        wanted = [token for token in range(position + 1) if token // block in best]
        assert seen[:count].tolist() == wanted and (seen[count:] == position).all()


def test_the_references_score_does_not_depend_on_the_order_of_its_terms():
    """Large terms cancel, and what is left of the small ones would decide."""
    keys, one = torch.tensor([[1, -1, 1e-20], [1e-20, 1, -1]]), torch.ones(1, dtype=torch.int64)
    for order in ([0, 1], [1, 0]):
        blocks = Blocks.of_one_sequence(keys[order])
        assert reference(torch.ones(1, 1, 3), one - 1, one, blocks, 1, 1).keys[0, 0] == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "dim", "block", "budget"), [(4, 256, 4, 512), (1, 8, 1, 1), (11, 72, 3, 40)]
)
def test_the_kernel_picks_what_the_reference_does(heads, dim, block, budget):
    reach = (budget + 1) * block - 1
    case = paged_case("cuda", [1, reach, reach + 1, 9001], heads, dim, block, whole_numbers)
    assert all(map(torch.equal, choose_blocks(*case, budget), reference(*case, budget)))


@pytest.mark.gpu
def test_a_choice_depends_on_neither_the_batch_nor_the_pages():
    queries, sequences, positions, blocks, block = case = paged_case(
        "cuda", [7000, 3000], 4, 256, 4
    )
    found = choose_blocks(*case, 100).keys
    for i in (0, 7, 50):
        keys = blocks.keys[blocks.page_table[sequences[i]]].flatten(0, 1)[block - 1 :: block]
        own = queries[i : i + 1], sequences[:1], positions[i : i + 1], Blocks.of_one_sequence(keys)
        assert torch.equal(choose_blocks(*own, block, 100).keys[0], found[i])
