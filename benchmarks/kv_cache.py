"""What an FP8 cache does to a real model: perplexity, and KL from the same model without one."""

import argparse
from pydoc_data.topics import topics

import torch
import transformers
from accuracy import against, load
from kernel_timing import print_table

from fp8lora.data import demo


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=demo.MODEL)
    parser.add_argument("--sequences", type=int, default=4)
    parser.add_argument("--length", type=int, default=2048)
    args = parser.parse_args()
    text = "\n".join(dict.fromkeys(topics.values()))
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(args.model)(text).input_ids)
    # Weight-only, since FP8 activations would magnify any difference to their own noise.
    options = {
        "activations": "bf16",
        "dtype": "bfloat16" if torch.cuda.is_available() else "float32",
    }
    models = {mode: load(args.model, "row", kv_cache=mode, **options) for mode in ("bf16", "fp8")}
    ids = ids[: args.sequences * args.length].to(models["bf16"].device)
    batches = list(ids.view(args.sequences, 1, args.length))
    rows = {mode: against(model, models["bf16"], batches) for mode, model in models.items()}
    print_table("kv_cache", rows, digits=4)


if __name__ == "__main__":
    main()
