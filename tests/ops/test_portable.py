"""The portable path against the reference. On a CPU the same code compiles to C++, not Triton."""

import pytest
import torch
from torch._dynamo.utils import counters
from twins import build, calls, distance, fused_layers, step, tokens

import fp8lora
from fp8lora.commands import cli
from fp8lora.ops import backend, general
from fp8lora.ops.checks import FP8
from fp8lora.ops.elementwise import fused_reference, stages
from fp8lora.ops.gemm import portable_gemm, reference
from fp8lora.ops.gemm.quantize import Quantization
from fp8lora.ops.projection import backward_quantization

ops = torch.ops.fp8lora
pytestmark = pytest.mark.filterwarnings("ignore:bf16 and fp16 are mixed")  # the C++ backend's


@pytest.fixture(autouse=True)
def portable():
    fp8lora.set_kernels("portable")
    backend.say_once.cache_clear()
    counters.clear()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield
    fp8lora.set_kernels("auto")


def test_e4m3_is_encoded_as_torch_does(device):
    every_bf16 = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).float()
    # bf16 holds every tie between two e4m3 values. Their neighbours in fp32 must not round as ties.
    beside = [every_bf16.nextafter(torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    values = torch.cat([every_bf16, *beside, torch.randn(10**5) * 100])
    values = values[values.abs() <= 448].to(device)
    assert torch.equal(general.encode_e4m3(values), values.to(FP8).view(torch.int8))
    nans = torch.tensor([torch.nan, -torch.nan], device=device)
    assert general.encode_e4m3(nans).view(FP8).float().isnan().all()


def test_every_byte_dequantizes_to_its_value(device):
    qdata = torch.arange(256, dtype=torch.uint8, device=device).view(FP8).view(4, 64)
    found = general.dequantized(qdata, torch.ones(4, 1, device=device), (1, 64))
    is_number = ~qdata.float().isnan()
    assert torch.equal(found.float()[is_number], qdata.float()[is_number])


@pytest.mark.parametrize(
    ("group", "is_folded"), [(320, False), (64, False), (128, False), (320, True)]
)
def test_the_quantizer_follows_its_reference(random, group, is_folded):
    x = random(40, 320) * random(40, 1).mul(4).exp()
    x[3] = 0
    how = group, random(320, dtype=torch.float32).exp() if is_folded else None
    (q, scale), expected = (
        ops.quantize_activations(x, *how),
        reference.quantize_activations(x, *how),
    )
    # Triton's division may be off in its last bits, which can move a tie.
    torch.testing.assert_close(scale, expected[1], rtol=1e-6, atol=0)
    torch.testing.assert_close(q.float(), expected[0].float(), rtol=2**-3, atol=2**-9)
    assert (q.float() != expected[0].float()).float().mean() < 0.02
    assert not q[3].float().any()


@pytest.mark.parametrize("is_folded", [False, True])
def test_a_stage_quantizes_its_rounded_result_in_the_same_call(random, is_folded):
    how = Quantization(320, random(320, dtype=torch.float32).exp() if is_folded else None)
    gates, found = random(40, 640), []
    assert calls(general, "_compiled", lambda: found.append(stages.swiglu(gates, how))) == 1
    [(y, q, scale)] = found
    torch.testing.assert_close(y, fused_reference.swiglu(gates).to(y.dtype))
    _, expected_q, expected_scale = how.apply(y)
    torch.testing.assert_close(scale, expected_scale, rtol=1e-6, atol=0)
    assert (q.float() != expected_q.float()).float().mean() < 0.002


@pytest.mark.parametrize("mode", ["fp8", "fp8 before SM89", "bf16"])
@pytest.mark.parametrize(
    ("n", "block_size"),
    [(192, "row"), (192, "tensor"), (192, (64, 64)), (192, (128, 128)), (200, "row")],
    ids=str,
)
def test_both_gemms_follow_their_references(random, weight, monkeypatch, n, block_size, mode):
    if mode == "fp8 before SM89":
        monkeypatch.setattr(portable_gemm, "has_fp8_matmul", lambda device: False)
    w = weight(n, 320, block_size)
    for count in (0, 1, 37):
        x, dy, low = (random(count, 320), None), (random(count, n), None), random(count, 5)
        if mode != "bf16":
            x = reference.quantize_activations(x[0], w[2][1])
            dy = reference.quantize_activations(dy[0], *backward_quantization(*w[1:], n))
        for name, arguments in (
            ("gemm", (*x, *w, random(n), low, random(n, 5) / 8)),
            ("gemm_backward", (*dy, *w, low, random(320, 5) / 8)),
        ):
            found, exact = getattr(ops, name)(*arguments), getattr(reference, name)(*arguments)
            assert found.shape == exact.shape
            assert not count or distance(found, exact) < 2**-7


def test_row_scales_multiply_in_fp8_both_ways(random, weight, device):
    w, x = weight(192, 320, "row"), random(37, 320).requires_grad_()
    assert portable_gemm.has_fp8_matmul(x.device)

    def both_ways():
        ops.linear(x, *w, None, None, None, "fp8", "fp8").sum().backward()

    assert calls(torch, "_scaled_mm", both_ways) == 2


@pytest.mark.parametrize(
    ("n", "block_size", "reason"),
    [(192, (64, 64), "block-scaled"), (192, (128, 128), "ragged"), (200, "row", "200 x 320")],
)
def test_a_slower_product_says_why(random, weight, caplog, n, block_size, reason):
    ops.linear(random(37, 320), *weight(n, 320, block_size), None, None, None, "fp8")
    assert reason in caplog.text


def test_a_torch_with_no_fp8_matmul_says_so(monkeypatch, caplog):
    def refuse(*arguments, **options):
        raise RuntimeError("only on compute capability 8.9 or later")

    monkeypatch.setattr(torch, "_scaled_mm", refuse)
    assert not portable_gemm.has_fp8_matmul.__wrapped__(torch.device("cpu"))
    assert "done in bf16: only on compute capability 8.9" in caplog.text


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_stays_in_its_token(random, weight, bad):
    x = random(37, 320)
    x[5, 7] = bad
    y = ops.linear(x, *weight(192, 320, "row"), None, None, None, "fp8")
    assert (~y.isfinite()).any(1).nonzero().flatten().tolist() == [5]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_new_lengths_compile_nothing(random, mode):
    weight = random(264)

    def run(*lengths):
        for length in lengths:
            with mode():
                ops.rms_norm(random(length, 264), None, weight, 1e-6, 264)
        return counters["stats"]["unique_graphs"]

    assert run(9, 10) == run(11, 64, 333, 1000)


def test_a_compiled_caller_gets_the_same_bits(random, weight):
    w, x = weight(192, 320, "row"), random(37, 320)

    def linear(x):
        return ops.linear(x, *w, None, None, None, "fp8")

    assert torch.equal(torch.compile(linear, fullgraph=True, backend="aot_eager")(x), linear(x))


def test_a_step_is_as_accurate_as_the_stock_model(device):
    modes = {"dtype": torch.bfloat16, "activations": "fp8", "backward": "fp8"}
    fused, stock = build(device, **modes)
    fused.gradient_checkpointing_enable()
    found = step(fused, tokens(device))
    assert fused_layers(fused, device) == 2
    assert not counters["graph_break"]
    assert "portable path runs" in str(fp8lora.explain(fused))

    fp8lora.set_kernels("auto")
    expected = step(stock, tokens(device))
    exact = step(stock.cpu().float(), tokens("cpu"))
    assert distance(found[1].cpu(), exact[1]) < 2 * distance(expected[1].cpu(), exact[1])
    assert found[0].item() == pytest.approx(exact[0].item(), rel=2**-7)


def test_the_flag_selects_it_and_doctor_checks_it(device, capsys):
    fp8lora.set_kernels("auto")
    assert cli.main(["doctor", "--device", device, "--kernels", "portable"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["active", "path", "portable"] in lines


def test_another_setting_is_refused():
    with pytest.raises(ValueError, match=r"'auto', 'portable'.*got 'triton'"):
        fp8lora.set_kernels("triton")
    assert backend.is_portable(torch.device("cpu"))


@pytest.mark.parametrize(
    ("capability", "is_portable"),
    [
        ((7, 5), False),
        ((8, 0), True),
        ((8, 9), True),
        ((9, 0), False),
        ((10, 0), True),
        ((12, 0), True),
    ],
)
def test_it_is_the_default_on_other_gpus(monkeypatch, capability, is_portable):
    pytest.importorskip("triton")
    fp8lora.set_kernels("auto")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(
        backend, "_is_portable_by_default", backend._is_portable_by_default.__wrapped__
    )
    assert backend.is_portable(torch.device("cuda", 0)) == is_portable
    assert not backend.is_portable(torch.device("cpu"))
