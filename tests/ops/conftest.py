import pytest
import torch

import fp8lora.ops  # noqa: F401


def _error(found, exact):
    return ((found.double() - exact.double()).norm() / exact.double().norm().clamp(1e-300)).item()


@pytest.fixture
def assert_accurate():
    """A result may be twice as far from fp32's as PyTorch's own is, at the same precision."""

    def check(found, exact, pytorch=None):
        pytorch = exact.to(torch.bfloat16) if pytorch is None else pytorch
        assert found.shape == exact.shape
        if exact.numel():
            assert _error(found, exact) <= 2 * _error(pytorch, exact)

    return check


@pytest.fixture
def random(device):
    return lambda *shape, dtype=torch.bfloat16: torch.randn(shape, device=device).to(dtype)


@pytest.fixture
def weight(random):
    """Rows and columns differ widely in size, so that a misplaced scale shows."""

    def make(n, k, block_size):
        def spread(size):
            return random(size, dtype=torch.float32).mul(0.5).exp()

        blocks = spread(-(-k // 32)).repeat_interleave(32)[:k]
        values = random(n, k) * spread(n)[:, None] * blocks * k**-0.5
        block_size = {"row": (1, k), "tensor": (n, k)}.get(block_size, block_size)
        return *torch.ops.fp8lora.quantize(values, block_size), block_size

    return make
