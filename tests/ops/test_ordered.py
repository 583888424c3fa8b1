import torch

from fp8lora.ops.ordered import sum_by_owner, take_rows


def test_sums_and_gradients_are_right_and_repeat(device):
    """It is large enough for a CPU to divide it among threads."""
    x, owners = torch.randn(2**14, 64, device=device), torch.randint(3, (2**14,), device=device)
    table = torch.zeros(4, 64, device=device, requires_grad=True)
    expected = torch.stack([x[owners == owner].double().sum(0) for owner in range(4)]).float()
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        sums = [sum_by_owner(x, owners, 4) for _ in range(5)]
        gradients = [torch.autograd.grad(take_rows(table, owners), table, x)[0] for _ in range(5)]
    finally:
        torch.set_num_threads(threads)
    for first, *others in (sums, gradients):
        torch.testing.assert_close(first, expected, rtol=0, atol=1e-2)
        assert all(torch.equal(other, first) for other in others)
