"""`vllm serve` serves a trained adapter over its base, on the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import fp8lora
from fp8lora.checkpoint import quantize_checkpoint
from fp8lora.rollout import Completion

START_SECONDS = 600
open_url = build_opener(ProxyHandler({})).open


@contextmanager
def serving(lab, base, adapter):
    holder = socket.socket()  # It keeps others off the port. vLLM, which names it, may share it.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    host, port = holder.getsockname()
    options = lab.stock_options | {"host": host, "port": port, "enable_lora": True}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(base)]
    command += ["--lora-modules", f"trained={adapter}"]
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        command += [flag] if value is True else [flag, text]
    server = subprocess.Popen(command, env=lab.offline_environment, start_new_session=True)
    try:
        deadline = time.monotonic() + START_SECONDS
        while True:
            assert server.poll() is None and time.monotonic() < deadline, "vllm serve did not start"
            with suppress(OSError), open_url(f"http://{host}:{port}/health"):
                break
            time.sleep(0.5)
        yield f"http://{host}:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        holder.close()


def complete(url, model, prompt):
    body = {"model": model, "prompt": prompt, "n": 4, "max_tokens": 12, "seed": 0}
    body |= {"logprobs": 0, "return_token_ids": True, "ignore_eos": True}
    headers = {"Content-Type": "application/json"}
    with open_url(Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)) as reply:
        choices = json.load(reply)["choices"]
    return [Completion(c["token_ids"], c["logprobs"]["token_logprobs"], True) for c in choices]


# vLLM's CPU build has no FP8 kernels of its own.
@pytest.mark.parametrize("scaling", [None, pytest.param("row", marks=pytest.mark.gpu)])
def test_an_adapter_is_served_over_its_base(lab, tmp_path, scaling):
    if scaling is None and lab.device == "cuda":
        pytest.skip("the FP8 case covers this one")
    base = tmp_path / "bf16"
    lab.base().save_pretrained(base)
    words = models.WordLevel({f"w{index}": index for index in range(lab.vocab_size)}, "w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(base)
    if scaling:
        quantize_checkpoint(base, tmp_path / "fp8", scaling)
        base = tmp_path / "fp8"
    model = lab.policy(fp8lora.from_pretrained(base, bool(scaling), activations="bf16"))
    lab.update(model, seed=0)
    model.save_pretrained(tmp_path / "adapter")

    prompt = lab.prompt(11)
    with serving(lab, base, tmp_path / "adapter") as url:
        trained, untrained = (complete(url, name, prompt) for name in ("trained", str(base)))
    assert lab.gap(model, prompt, trained) < 0.18 < lab.gap(model, prompt, untrained) / 2
