"""FP8 matmuls for trainable weights: NeMo Automodel's interface, on `torchao.float8`."""

import dataclasses
import sys
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn

from fp8lora.guards.options import Options, option
from fp8lora.tensor import FP8Tensor

__all__ = ["FP8Config", "apply_fp8_to_model", "precompute_fsdp_scales", "verify_fp8_conversion"]

RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")

# Automodel's `to_dict` spells these fields differently.
_DICT_KEYS = {name: f"fp8_{name}" for name in ("recipe_name", "filter_fqns", "emulate")}


@dataclasses.dataclass
class FP8Config(Options):
    """How `apply_fp8_to_model` converts a model.

    Attributes:
        recipe_name: one of `RECIPES`; `None` means `"tensorwise"`.
        enable_fsdp_float8_all_gather: FSDP2 gathers weights as FP8. Tensorwise only.
        precompute_float8_dynamic_scale_for_fsdp: with that, turns on `precompute_fsdp_scales`.
        force_recompute_fp8_weight_in_bwd: passed to torchao, which has deprecated it.
        filter_fqns: layers whose name contains one of these are left alone.
        emulate: rounds to FP8 but multiplies in fp32, on any device.
        enabled: `False` converts nothing, as in an Automodel YAML file.
    """

    recipe_name: str | None = option(None, "how tensors are scaled", choices=RECIPES)
    enable_fsdp_float8_all_gather: bool = False
    precompute_float8_dynamic_scale_for_fsdp: bool = False
    force_recompute_fp8_weight_in_bwd: bool = False
    filter_fqns: list[str] = dataclasses.field(default_factory=list)
    emulate: bool = False
    enabled: bool = True

    @classmethod
    def from_config_node(cls, node: Any) -> Self:
        """Reads a mapping, such as `to_dict` gives, or an object's attributes. `None` is empty."""
        names = {field.name: field.name for field in dataclasses.fields(cls)}
        names |= {key: name for name, key in _DICT_KEYS.items()}
        if not isinstance(node, Mapping):
            node = {key: getattr(node, key) for key in names if hasattr(node, key)}
        if unknown := [key for key in node if key not in names and key != "_target_"]:
            warnings.warn(f"ignoring {unknown}: FP8Config has no such field", stacklevel=2)
        return cls(**{names[key]: value for key, value in node.items() if key in names})

    def to_dict(self) -> dict[str, Any]:
        """The settings under Automodel's keys; `enabled` appears only when it is false."""
        values = dataclasses.asdict(self)
        if self.enabled:
            del values["enabled"]
        return {_DICT_KEYS.get(name, name): value for name, value in values.items()}


def _torchao() -> Any:
    try:
        import torchao.float8
    except ImportError as error:
        raise ModuleNotFoundError(
            "trainable FP8 needs torchao: pip install 'fp8lora[torchao]'"
        ) from error
    return torchao.float8


def apply_fp8_to_model(
    model: nn.Module,
    filter_fqns: Sequence[str] | FP8Config | None = None,
    recipe_name: str | None = None,
    force_recompute_fp8_weight_in_bwd: bool = False,
    enable_fsdp_float8_all_gather: bool = False,
    emulate: bool = False,
    *,
    config: FP8Config | None = None,
) -> nn.Module:
    """Gives the model's `nn.Linear` layers FP8 matmuls, in place, and returns it.

    Takes `FP8Config`'s fields, or an `FP8Config`, as `config` or as the second argument. Skips
    filtered names, dimensions that 16 does not divide, and layers already frozen in FP8.
    """
    if config is None and isinstance(filter_fqns, FP8Config):
        config, filter_fqns = filter_fqns, None
    from_keywords = FP8Config(
        recipe_name=recipe_name,
        enable_fsdp_float8_all_gather=enable_fsdp_float8_all_gather,
        force_recompute_fp8_weight_in_bwd=force_recompute_fp8_weight_in_bwd,
        filter_fqns=filter_fqns or [],  # type: ignore[arg-type]
        emulate=emulate,
    )
    if config is not None and from_keywords != FP8Config():
        raise TypeError("give an FP8Config or individual settings, not both")
    config = config or from_keywords
    if not config.enabled:
        return model
    has_fp8_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
    if not (has_fp8_gpu or config.emulate):
        raise ValueError("FP8 matmuls need an SM89 or later GPU; pass emulate=True to go without")

    float8, recipe = _torchao(), _recipe(config)
    owners = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))

    def is_convertible(layer: nn.Module, name: str) -> bool:
        if type(layer) is not nn.Linear or isinstance(layer.weight, FP8Tensor):
            return False
        if recipe.enable_fsdp_float8_all_gather and owners[id(layer.weight)] > 1:
            return False  # torchao would replace the parameter, and so untie it
        is_aligned = layer.in_features % 16 == 0 and layer.out_features % 16 == 0
        return is_aligned and not any(part in name for part in config.filter_fqns)

    return float8.convert_to_float8_training(model, config=recipe, module_filter_fn=is_convertible)


def _recipe(config: FP8Config) -> Any:
    name = config.recipe_name or "tensorwise"
    if config.enable_fsdp_float8_all_gather and name != "tensorwise":
        warnings.warn(f"the {name} recipe ignores enable_fsdp_float8_all_gather", stacklevel=3)
    return dataclasses.replace(
        _torchao().Float8LinearConfig.from_recipe_name(name),
        enable_fsdp_float8_all_gather=config.enable_fsdp_float8_all_gather and name == "tensorwise",
        force_recompute_fp8_weight_in_bwd=config.force_recompute_fp8_weight_in_bwd,
        emulate=config.emulate,
        pad_inner_dim=True,  # the weight's gradient sums over tokens, of which there is any number
    )


def precompute_fsdp_scales(model: nn.Module, config: FP8Config) -> None:
    """Call after `optimizer.step()`: if `config` asks, one all-reduce finds all the scales."""
    if config.enabled and config.precompute_float8_dynamic_scale_for_fsdp:
        _torchao().precompute_float8_dynamic_scale_for_fsdp(model)


def verify_fp8_conversion(model: nn.Module) -> dict[str, Any]:
    """Counts linear layers, and those that run in FP8: torchao's, and frozen ones."""
    # Without torchao imported there can be none of its layers, so it need not be installed.
    trainable = getattr(sys.modules.get("torchao.float8.float8_linear"), "Float8Linear", ())
    linears = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    converted = [
        {"name": name, "type": type(layer).__name__, "weight_shape": list(layer.weight.shape)}
        for name, layer in linears.items()
        if isinstance(layer, trainable)
        or isinstance(getattr(layer.weight, "_local_tensor", layer.weight), FP8Tensor)
    ]
    return {
        "linear_count": len(linears),
        "fp8_count": len(converted),
        "conversion_rate": 100 * len(converted) / len(linears) if linears else 0.0,
        "fp8_modules": converted,
        "success": bool(converted),
    }
