"""The tensor subclass, and the two tables through which it answers PyTorch's operators."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import torch

from fp8lora.ops import checks
from fp8lora.ops.gemm import reference

Handler = TypeVar("Handler", bound=Callable[..., Any])

# Python-level functions, seen above autograd; and ATen operators, seen below it.
_FUNCTIONS: dict[Any, Callable[..., Any]] = {}
_OPERATORS: dict[Any, Callable[..., Any]] = {}

LOGICAL_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def handles(*targets: Any) -> Callable[[Handler], Handler]:
    """Registers a handler for torch functions, ATen overloads, or both."""

    def register(handler: Handler) -> Handler:
        for target in targets:
            table = _OPERATORS if isinstance(target, torch._ops.OpOverload) else _FUNCTIONS
            table[target] = handler
        return handler

    return register


def unsupported(operation: object, detail: str = "") -> NotImplementedError:
    return NotImplementedError(
        f"FP8Tensor does not support {operation}{detail}. It is a frozen weight: call "
        ".dequantize() for an ordinary tensor, or fp8lora.save_merged() to merge an adapter."
    )


class FP8Tensor(torch.Tensor):
    """A frozen matrix whose value is `qdata * scale`, with one scale to each block.

    Attributes:
        qdata: `float8_e4m3fn [N, K]`.
        scale: `float32 [ceil(N / bn), ceil(K / bk)]`.
        block_size: `(bn, bk)`; `(1, K)` is row scaling and `(N, K)` one scale for the tensor.
        activations: `"fp8"` quantizes the input of `x @ w.t()`; `"bf16"` is weight-only.
        backward: `"fp8"` quantizes the gradient in `grad @ w`; `"exact"` does not.
        activation_bound: caps the magnitude from which an activation's scale is computed.

    `dtype` is the dtype that the weight stands in for: casts change it, never the FP8 data.
    The weight receives no gradient.
    """

    qdata: torch.Tensor
    scale: torch.Tensor
    block_size: tuple[int, int]
    activations: str
    backward: str  # type: ignore[assignment]  # hides Tensor.backward, which a weight never needs
    activation_bound: float | None

    def __new__(
        cls,
        qdata: torch.Tensor,
        scale: torch.Tensor,
        block_size: Sequence[int],
        *,
        dtype: torch.dtype = torch.bfloat16,
        activations: str = "fp8",
        backward: str = "exact",
        activation_bound: float | None = None,
    ) -> Self:
        scale = cls._checked_scale(qdata, scale, list(block_size))
        checks.check_modes(activations, backward)
        if dtype not in LOGICAL_DTYPES:
            raise TypeError(f"dtype must be one of {LOGICAL_DTYPES}, got {dtype}")
        if activation_bound is not None and not activation_bound > 0:
            raise ValueError(f"activation_bound must be positive, got {activation_bound}")
        return cls._wrap(
            qdata,
            scale,
            dtype,
            block_size=(block_size[0], block_size[1]),
            activations=activations,
            backward=backward,
            activation_bound=activation_bound,
        )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` has done the work."""

    @staticmethod
    def _checked_scale(
        qdata: torch.Tensor, scale: torch.Tensor, block_size: Sequence[int]
    ) -> torch.Tensor:
        if scale.numel() == 1:
            scale = scale.reshape(1, 1)
        checks.check_weight(qdata, scale, block_size)
        return scale

    @classmethod
    def _wrap(
        cls, qdata: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, **settings: Any
    ) -> Self:
        """Builds without checks, which a transposed or sliced view would not pass."""
        self = torch.Tensor._make_wrapper_subclass(
            cls, qdata.shape, strides=qdata.stride(), dtype=dtype, device=qdata.device
        )
        self.__dict__.update(settings, qdata=qdata, scale=scale)
        return self

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        """Spares the most used attribute a trip through `__torch_function__`."""
        return self.qdata.shape

    def _settings(self) -> dict[str, Any]:
        return {
            "block_size": self.block_size,
            "activations": self.activations,
            "backward": self.backward,
            "activation_bound": self.activation_bound,
        }

    def _with(
        self,
        qdata: torch.Tensor,
        scale: torch.Tensor,
        dtype: torch.dtype | None = None,
        **changes: Any,
    ) -> Self:
        return self._wrap(qdata, scale, dtype or self.dtype, **(self._settings() | changes))

    def _view(self, qdata: torch.Tensor, scale: torch.Tensor, **changes: Any) -> Self:
        # Autograd hands a view its base's version counter, which an inference tensor refuses.
        with torch.inference_mode(self.is_inference()):
            return self._with(qdata, scale, **changes)

    def _flattened(self) -> torch.Tensor:
        """`view(-1)`: the values, which DistributedDataParallel broadcasts when it starts."""
        return self.dequantize().view(-1)

    def _assign(self, source: torch.Tensor, non_blocking: bool) -> None:
        """`copy_`. It never requantizes, since that would quietly undo most of a merge."""
        if isinstance(source, FP8Tensor) and source.block_size == self.block_size:
            if self._base is not None and self._base.numel() != self.numel():
                raise unsupported("copy_", " into a slice, whose scales also serve its neighbours")
            self.qdata.copy_(source.qdata, non_blocking)
            self.scale.copy_(source.scale, non_blocking)
            return
        values = source.dequantize() if isinstance(source, FP8Tensor) else source
        if not torch.equal(values.to(self.device), self.dequantize(values.dtype)):
            raise TypeError(
                f"copy_ into an FP8Tensor needs an FP8Tensor of block size {self.block_size}: call "
                "fp8lora.quantize() on the values, or fp8lora.save_merged() to merge an adapter"
            )

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns the value as an ordinary tensor, in `self.dtype` by default."""
        return reference.dequantize(self.qdata, self.scale, self.block_size, dtype or self.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        return (
            f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"device='{self.device}', {settings})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Going through `memo` keeps weights that share one buffer together in the copy.
        state = copy.deepcopy(self.__dict__, memo)
        duplicate = self._with(state["qdata"], state["scale"])
        duplicate.__dict__.update(state)
        return duplicate

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["qdata", "scale"], (self.dtype, tuple(self._settings().items()))

    @classmethod
    def __tensor_unflatten__(
        cls, tensors: dict[str, torch.Tensor], context: Any, outer_size: Any, outer_stride: Any
    ) -> Self:
        dtype, settings = context
        return cls._wrap(tensors["qdata"], tensors["scale"], dtype, **dict(settings))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _FUNCTIONS.get(func, func)(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _OPERATORS:
            return _OPERATORS[func](*args, **kwargs)
        # Without autograd, as in inference mode, composite operators arrive here whole.
        result = func.decompose(*args, **kwargs)
        if result is NotImplemented:
            raise unsupported(func)
        return result


# Lets `torch.load(weights_only=True)` read a state dict; rebuilding one runs none of our code.
torch.serialization.add_safe_globals([FP8Tensor])
