"""How far vLLM's log-probs are from the trainer's on a real model, when exact and when weight-only.

The adapter is new, so it is zero. Sampling is at temperature 1, and the KL is the k3 estimate.
"""

import argparse
import json

import peft
import torch
from transformers import AutoTokenizer

import fp8lora
from fp8lora.rollout import Sampling
from fp8lora.rollout.vllm import VLLMRollout
from fp8lora.rollout.vllm.check import trainer_logprobs

QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a short story about a lighthouse.",
    "What is 17 times 23? Think step by step.",
    "Write a Python function that reverses a linked list.",
    "Give me a recipe for lentil soup.",
    "Summarize the causes of the French Revolution.",
    "How does a bicycle stay upright?",
    "Draft a polite email that asks for a later deadline.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scaling", choices=["row", "block"], default="row")
    parser.add_argument("--generations", type=int, default=8, help="for each of eight prompts")
    parser.add_argument("--new-tokens", type=int, default=64)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    sampling = Sampling(args.new_tokens, stop_token_ids=(tokenizer.eos_token_id,))
    lora = peft.LoraConfig(r=32, target_modules="all-linear")
    model = fp8lora.get_peft_model(fp8lora.from_pretrained(args.model, args.scaling), lora)
    for activations in (None, "bf16"):
        rollout = VLLMRollout(
            model,
            max_model_len=max(map(len, prompts)) + args.new_tokens,
            max_num_seqs=len(prompts) * args.generations,
            activations=activations,
            enforce_eager=True,
        )
        completions = rollout.generate(prompts, args.generations, sampling, seed=0)
        rollout.close()
        gaps = torch.cat(
            [
                trainer_logprobs(model, prompts[index // args.generations], [completion])[0]
                - torch.tensor(completion.logprobs)
                for index, completion in enumerate(completions)
            ]
        ).double()
        result = {
            "exact": rollout.exact,
            "tokens": len(gaps),
            "kl": (gaps.expm1() - gaps).mean().item(),
            "mean_gap": gaps.abs().mean().item(),
            "largest_gap": gaps.abs().max().item(),
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
