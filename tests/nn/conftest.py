import pytest

from fp8lora.interop import attention as interop


@pytest.fixture(params=["ours", "the model's"])
def attention(request, monkeypatch):
    """A fused layer is one run around our attention, or two around the model's own."""
    monkeypatch.setattr(interop, "has_kernel", lambda *_: request.param == "ours")
