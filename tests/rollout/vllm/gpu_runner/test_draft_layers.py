"""A drafter that starts from a checkpoint's `mtp.*` tensors, against vLLM's class for them."""

import inspect
from contextlib import closing
from unittest import mock

import torch
from guesses import guessing, play
from test_hybrids import HYBRID

import fp8lora
from fp8lora.rollout import Sampling
from fp8lora.rollout.drafting import teacher
from fp8lora.rollout.vllm import VLLMRollout
from fp8lora.rollout.vllm.engine.process import isolated
from fp8lora.rollout.vllm.planned.weights import PlannedWeights

# With no delta net, for which the CPU build has no kernels.
CONFIG = {"layer_types": ["full_attention"] * 2, "head_dim": 256, "mtp_num_hidden_layers": 1}


def test_the_first_draft_has_the_logits_of_vllms_predictor(lab, tmp_path, save_with_draft_layer):
    save_with_draft_layer(unquantized := lab.base("qwen3_5_text", **CONFIG), tmp_path)
    prompt, calls = lab.prompt(40), []

    with isolated(torch.empty(0, device=lab.device).device):
        from vllm.models.qwen3_5 import Qwen3_5MTP  # Each platform has its own.
    predictor = inspect.getmodule(Qwen3_5MTP).Qwen3_5MultiTokenPredictor

    def watch(module, tokens, *others, stock=predictor.forward):
        calls.append((tokens.tolist(), (states := stock(module, tokens, *others)).clone()))
        return states

    with mock.patch.object(predictor, "forward", watch):
        drafts = {"method": "mtp", "num_speculative_tokens": 1}
        whole = {"enable_prefix_caching": False}  # or a sibling with a cached start may come first
        lab.sample_with_stock_vllm(tmp_path, prompt, speculative_config=drafts, **whole)
    rows = len(prompt) - 1
    theirs = next(states[:rows] for tokens, states in calls if tokens[:rows] == prompt[1:])

    model = lab.policy(fp8lora.from_pretrained(tmp_path)).get_base_model()
    (weights := PlannedWeights(model, 64)).add_drafter(model)
    own, tokens = weights.drafter, torch.tensor(prompt, device=lab.device)
    with torch.no_grad():
        last = unquantized.model(input_ids=tokens[None], use_cache=False).last_hidden_state[0]
    others = torch.randn(2, *last.shape).to(last)
    ours = next(teacher.drafted_states(own, [*others, last], tokens, [len(tokens)])).detach()
    found, wanted = (x[:rows].float() @ own.head.float().T for x in (ours, theirs))
    assert (found - wanted).norm() < 0.04 * wanted.norm()


def test_it_drafts_by_default_and_changes_no_token(lab, tmp_path, save_with_draft_layer):
    save_with_draft_layer(lab.base("qwen3_5_text", **HYBRID), tmp_path)
    lab.update(model := lab.policy(fp8lora.from_pretrained(tmp_path)), seed=0)
    requests = [(lab.prompt(length), Sampling(8)) for length in (9, 20)]
    with closing(lab.start(model, speculation="off")) as rollout:
        expected = play(rollout, requests)
    with closing(VLLMRollout(model, max_model_len=320, max_num_seqs=8)) as rollout:
        assert "down" in rollout.drafter.inherited
        with guessing(requests, expected, 0.7):
            assert play(rollout, requests) == expected
