"""What the tests of drafting share, with an engine or without."""

import pytest
import torch
from safetensors.torch import load_file, save_file


@pytest.fixture
def save_with_draft_layer():
    """Saves a model with random `mtp.*` tensors like those of its last layer that attends."""

    def save(model, folder):
        model.save_pretrained(folder)
        generator, hidden = torch.Generator().manual_seed(0), model.config.hidden_size
        layer = [own for own in model.get_decoder().layers if hasattr(own, "self_attn")][-1]
        shapes = {f"layers.0.{name}": own.shape for name, own in layer.state_dict().items()}
        shapes["fc.weight"] = hidden, 2 * hidden
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            shapes[f"{name}.weight"] = (hidden,)
        tensors = load_file(path := folder / "model.safetensors")
        for name, shape in shapes.items():
            std = 0.3 if len(shape) == 1 else shape[-1] ** -0.5
            tensors[f"mtp.{name}"] = (std * torch.randn(shape, generator=generator)).bfloat16()
        save_file(tensors, path, {"format": "pt"})

    return save
