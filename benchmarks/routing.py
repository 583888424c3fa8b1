"""How a mixture spreads its tokens, which decides how fast it can run.

As a script, it measures a trained model on the text of Python's documentation.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

# Of 128 experts the busiest then gets three times the mean, as in the trained model below.
UNEVENNESS = 0.22


@torch.no_grad()
def make_uneven(router: Tensor) -> Tensor:
    """Scales a random `router [experts, width]` in place, row by row. An expert whose logits vary
    more is chosen more often."""
    order = torch.randperm(len(router), generator=torch.Generator().manual_seed(0), device="cpu")
    normal = torch.special.ndtri((order + 0.5) / len(router))
    scales = (UNEVENNESS * (normal - normal.max())).exp().to(router.device)
    return router.copy_(router.float() * scales[:, None])


def spread(chosen: Sequence[Tensor], experts: int) -> dict[str, float]:
    """Means over the layers, from the experts that each one's tokens chose."""
    counts = torch.stack([own.flatten().bincount(minlength=experts) for own in chosen]).float()
    return {
        "busiest_expert_over_mean": round((counts.amax(1) / counts.mean()).mean().item(), 2),
        "idle_experts": round((counts == 0).float().mean().item(), 3),
    }


@torch.no_grad()
def spread_of(model: Any, ids: Tensor) -> dict[str, float]:
    """Of a transformers model, on a batch of tokens."""
    with torch.compiler.set_stance("force_eager"):
        routers = model.model(input_ids=ids, output_router_logits=True).router_logits
    chosen = [logits.topk(model.config.num_experts_per_tok).indices for logits in routers]
    return spread(chosen, routers[0].shape[1])


@contextmanager
def watched_choices(owner: Any, name: str, pick: Callable[[Any], Tensor]) -> Iterator[list[Tensor]]:
    """What `pick` takes from each result of a router, `owner.name`, outside CUDA graphs."""
    kept: list[Tensor] = []
    route = getattr(owner, name)

    def watched(*arguments: Any, **options: Any) -> Any:
        kept.append(pick(results := route(*arguments, **options)).clone())
        return results

    with mock.patch.object(owner, name, watched):
        yield kept


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    name = parser.parse_args().model
    device = "cuda" if torch.cuda.is_available() else "cpu"
    trained = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = transformers.AutoTokenizer.from_pretrained(name)("\n".join(topics.values())).input_ids
    rows = torch.tensor(text, device=device).unfold(0, 512, len(text) // 8)[:8]
    print(spread_of(trained.to(device), rows))
