"""What FP8 does to a real model: perplexity, KL from bf16, and the adapters' gradients."""

import argparse
import itertools
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers
from kernel_timing import print_table

import fp8lora
from fp8lora.data import demo
from fp8lora.interop.experts import TARGET_PARAMETERS
from fp8lora.models.targets import expert_layers

MODES = [("bf16", "exact"), ("fp8", "exact"), ("fp8", "fp8")]


def load(name: str, scaling: str | bool, **modes: str) -> Any:
    model = fp8lora.from_pretrained(name, load_in_fp8=scaling, **modes)
    torch.manual_seed(0)
    stacks = TARGET_PARAMETERS if expert_layers(model) else None
    config = peft.LoraConfig(r=16, target_modules="all-linear", target_parameters=stacks)
    return fp8lora.get_peft_model(model, config)


def trained_adapter(model: Any, batches: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """A few steps, since a new adapter's zero B would give every A a zero gradient."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-4)
    for ids in batches:
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
    return peft.get_peft_model_state_dict(model)


@torch.no_grad()
def against(model: Any, reference: Any, batches: list[torch.Tensor]) -> dict[str, float]:
    losses, divergences = [], []
    with model.disable_adapter(), reference.disable_adapter():
        for ids in batches:
            ours, theirs = (m(ids).logits.float().log_softmax(-1) for m in (model, reference))
            losses.append(F.nll_loss(ours[:, :-1].flatten(0, 1), ids[:, 1:].flatten()))
            divergences.append((theirs.exp() * (theirs - ours)).sum(-1).mean())
    return {
        "perplexity": torch.stack(losses).mean().exp().item(),
        "KL from bf16": torch.stack(divergences).mean().item(),
    }


def gradients(model: Any, batches: list[torch.Tensor]) -> torch.Tensor:
    """A row for each batch: every adapter's gradient."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    losses = (model(input_ids=ids, labels=ids).loss for ids in batches)
    each = (torch.autograd.grad(loss, parameters) for loss in losses)
    return torch.stack([torch.cat([part.flatten() for part in parts]) for parts in each]).double()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=demo.MODEL)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--batches", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()
    text = args.text.read_text() if args.text else "\n".join(dict.fromkeys(topics.values()))
    reference = load(args.model, False)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(args.model)(text).input_ids)
    needed = 2 * args.batches * 4 * args.length
    if len(ids) < needed:
        parser.error(f"the text has {len(ids)} tokens, and these settings need {needed}")
    batches = list(ids[:needed].view(-1, 4, args.length).to(reference.device))
    held_out, adapter = batches[::2], trained_adapter(reference, batches[1::2])
    bf16 = gradients(reference, held_out)

    def row(model: Any, found: torch.Tensor, exact: torch.Tensor) -> dict[str, float]:
        return against(model, reference, held_out) | {
            "least cosine with bf16": F.cosine_similarity(found, bf16).min().item(),
            "least cosine with exact": F.cosine_similarity(found, exact).min().item(),
        }

    rows = {"bf16": row(reference, bf16, bf16)}
    for scaling, (activations, backward) in itertools.product(("row", "block"), MODES):
        model = load(args.model, scaling, activations=activations, backward=backward)
        peft.set_peft_model_state_dict(model, adapter)
        found = gradients(model, held_out)
        if backward == "exact":
            exact = found
        rows[f"{scaling}, {activations}, {backward}"] = row(model, found, exact)
    print_table("scaling, activations, backward", rows, digits=4)


if __name__ == "__main__":
    main()
