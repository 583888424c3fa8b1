"""The table in docs/models.md says what `explain` and the declarations say."""

import re
from pathlib import Path

import pytest

import fp8lora
from fp8lora.models import FAMILIES
from fp8lora.rollout.vllm import support
from fp8lora.rollout.vllm.planned.exactness import why_never_exact

PAGE = (Path(__file__).parents[2] / "docs/models.md").read_text()
COLUMNS = ["FP8", "Fused", "Packed", "vLLM", "Exact"]


def read_table():
    lines = PAGE.partition("\n| Family |")[2].partition("\n\n")[0].splitlines()
    assert lines[0].replace("|", " ").split() == ["`model_type`", *COLUMNS]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[2:]]
    return {kind: cells for _, kinds, *cells in rows for kind in re.findall(r"`(\w+)`", kinds)}


TABLE = read_table()


def test_every_declared_family_has_a_row():
    assert FAMILIES.keys() <= TABLE.keys()


@pytest.mark.parametrize("kind", TABLE)
def test_a_row(kind, checkpoint, ours, adapt, own_rule, monkeypatch):
    monkeypatch.setattr(support, "installed_version", lambda: "0.36.0+cpu")
    model = adapt(ours(checkpoint(kind)), fp8lora.get_peft_model)
    report = fp8lora.explain(model)
    has_vllm = report.sampler == "vllm"
    # The rest of exactness depends on the GPU, and not on the family.
    is_exact = has_vllm and why_never_exact(model.get_base_model()) is None
    found = report.fp8_share > 0.5, report.fused, report.packed, has_vllm, is_exact
    assert TABLE[kind] == ["yes" if flag else "no" for flag in found]
