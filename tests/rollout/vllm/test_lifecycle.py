"""Engines that follow one another in a process, as in a notebook."""

import gc
import io
import weakref
from contextlib import redirect_stdout
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fp8lora
from fp8lora.rollout import Sampling
from fp8lora.rollout.vllm import support
from fp8lora.rollout.vllm.engine.process import isolated


@pytest.fixture
def model(lab):
    return lab.policy(fp8lora.quantize_model(lab.base("llama"), "tensor", activations="bf16"))


def test_a_rank_above_max_lora_rank_is_refused(lab, model):
    with pytest.raises(ValueError, match="rank 8, above max_lora_rank=4"):
        lab.start(model, max_lora_rank=4)


def test_an_engine_argument_that_would_change_the_policy_is_refused(lab, model):
    with pytest.raises(ValueError, match="sets logprobs_mode itself"):
        lab.start(model, logprobs_mode="raw_logprobs")


def test_the_start_up_check_catches_a_policy_that_vllm_does_not_compute(lab, model):
    norm = model.get_base_model().model.norm
    norm.register_forward_hook(lambda module, inputs, output: -2 * output)
    with pytest.raises(RuntimeError, match="does not compute the trainer's policy"):
        lab.start(model, enforce_eager=True)
    assert not dist.is_initialized()


def test_another_release_that_fails_at_its_first_tokens_gets_one_message(lab, model, monkeypatch):
    other = support.installed_version().replace("0.", "9.", 1)
    monkeypatch.setattr(support, "installed_version", lambda: other)
    with isolated(model.device):
        from fp8lora.rollout.vllm.engine import stream
    monkeypatch.setattr(stream._ChosenLogprobs, "update_from_output", lambda self, output: None)
    with pytest.raises(support.CannotServe, match=f"TypeError.*needs vllm{support.RELEASES}"):
        lab.start(model, enforce_eager=True)
    assert not dist.is_initialized()


def test_lora_dropout_samples_on_plans_and_weight_only(lab):
    model = lab.policy(fp8lora.quantize_model(lab.base("llama")), lora_dropout=0.1).train()
    rollout = lab.start(model, enforce_eager=True)
    [layer] = rollout.llm.apply_model(lambda model: model.weights.model.layers[0])
    assert not rollout.exact and not layer.plan.mixer.entry[0].qkv.input_quantization.group
    lab.assert_follows_updates(model.eval(), rollout, noise=0.25)
    rollout.close()


def test_a_bf16_base_is_shared_too_and_a_new_engine_replaces_the_old(lab, model):
    with redirect_stdout(io.StringIO()):  # as in a notebook, it has no descriptor
        old = lab.start(model, enforce_eager=True)
    lab.assert_shares_weights(model, old)
    lab.assert_follows_updates(model, old)
    old.release()
    plain = lab.policy(lab.base("mistral", sliding_window=16))
    new = lab.start(plain, enforce_eager=True)
    with pytest.raises(RuntimeError, match="was closed"):
        old.generate([[1]], 1, Sampling(1), seed=0)
    old.close()  # must leave the new engine alone
    new.release()
    lab.assert_shares_weights(plain, new)
    lab.assert_follows_updates(plain, new)
    new.close()


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_vllms_own_model_leaves_transformers_classes_alone(lab, family):
    base = fp8lora.quantize_model(lab.base(family), activations="bf16")
    model = lab.policy(base, target_modules=["q_proj", "down_proj", "lm_head"])
    classes = {cls for module in base.modules() for cls in type(module).__mro__}

    def definitions():
        names = "__bases__", "__new__", "__init__", "__call__", "forward"
        return {(cls, name): getattr(cls, name, None) for cls in classes for name in names}

    before = definitions()
    rollout = lab.start(model, enforce_eager=True)
    lab.assert_follows_updates(model, rollout)
    rollout.close()
    assert not rollout.exact
    assert definitions() == before


def test_close_frees_the_kv_cache_and_keeps_the_weights(lab, model):
    prompt = lab.prompt(5)
    logits = lab.logits(model, prompt, [1, 2])
    rollout = lab.start(model, enforce_eager=True, kv_cache_memory_bytes=2**28)
    [attention] = rollout.llm.apply_model(
        lambda model: next(m for m in model.modules() if hasattr(m, "kv_cache"))
    )
    cache = weakref.ref(attention.kv_cache.untyped_storage())
    del attention
    rollout.release()
    rollout.close()
    rollout.close()
    rollout.release()
    gc.collect()
    assert cache() is None
    assert not dist.is_initialized()
    assert torch.equal(lab.logits(model, prompt, [1, 2]), logits)
    if lab.device == "cuda":
        from vllm.device_allocator.cumem import CuMemAllocator

        assert CuMemAllocator.get_instance().get_current_usage() == 0


def assert_starts_again(lab, model):
    from vllm.device_allocator.cumem import CuMemAllocator

    assert CuMemAllocator.get_instance().get_current_usage() == 0
    rollout = lab.start(model, enforce_eager=True)
    rollout.release()
    lab.assert_follows_updates(model, rollout)
    rollout.close()


@pytest.mark.gpu
def test_a_cache_that_cannot_fit_is_refused_and_a_smaller_one_starts(lab, model):
    with pytest.raises(torch.OutOfMemoryError, match=r"KV cache would take 512\.0 GiB"):
        lab.start(model, kv_cache_memory_bytes=2**39)
    assert_starts_again(lab, model)


@pytest.mark.gpu
def test_an_interrupted_start_frees_its_cache_and_the_next_one_works(lab, model):
    warm_up = "fp8lora.rollout.vllm.engine.worker.GuestWorker.compile_or_warm_up_model"
    # A notebook, too, keeps the last error and its traceback.
    with (
        mock.patch(warm_up, side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt) as kept,
    ):
        lab.start(model)
    assert_starts_again(lab, model)
    assert kept.traceback
