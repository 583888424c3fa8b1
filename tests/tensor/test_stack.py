"""A stack of experts holds the values of its matrices, however they are blocked or cut."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.tensor import FP8Stack, quantize, quantize_stack

sizes = st.integers(1, 12)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 2), sizes, sizes),
    st.sampled_from(["row", "block", "tensor"]),
    st.tuples(sizes, sizes),
)
def test_a_stack_is_its_matrices_quantized_alone(shape, scaling, block):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).exp()
    count, parts = shape[:2]
    stack = quantize_stack(map(list, values), count, scaling, block_size=block)
    alone = [quantize(m, scaling, block_size=block).dequantize() for m in values.flatten(0, 1)]
    wanted = torch.stack(alone).view(count, -1, shape[3])

    assert torch.equal(stack.dequantize(), wanted)
    assert torch.equal(stack.mT.contiguous().dequantize(), wanted.mT)
    assert torch.equal(stack[-1].dequantize(), wanted[-1])
    for found, own in zip(stack.chunk(parts, 1), wanted.chunk(parts, 1), strict=True):
        assert torch.equal(found.dequantize(), own)
    for cut in np.s_[1:, ::2], np.s_[:, 1:], np.s_[:, :, 1::3], np.s_[::2], np.s_[-1:, :-1]:
        if wanted[cut].numel():
            assert torch.equal(stack[cut].dequantize(), wanted[cut])
    with pytest.raises(NotImplementedError, match="experts' dimension"):
        stack.transpose(0, 1)


def test_experts_in_different_blocks_are_not_joined():
    experts = [[quantize(torch.randn(4, 4), scaling)] for scaling in ("row", "tensor")]
    with pytest.raises(ValueError, match=r"expert 1 is not in blocks of \(1, 4\)"):
        FP8Stack.join(experts, 2)
