import os
import tempfile

import pytest
import torch
from hypothesis.internal.conjecture import providers

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)

# Parallel workers have a core each, and so do the processes that their tests start.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    torch.set_num_threads(1)

# Hypothesis would mix in the constants of the modules that are imported so far. Even seeded
# examples would then depend on which files a worker ran before.
providers.is_local_module_file = lambda path: False

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers would report to the Hub.

# trackio reads this once, when TRL imports it. It would resume the runs in the home folder.
_TRACKIO_FOLDER = tempfile.TemporaryDirectory()
os.environ["TRACKIO_DIR"] = _TRACKIO_FOLDER.name


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the reference path, and on the kernels where there is a GPU."""
    return request.param


@pytest.fixture
def own_rule(monkeypatch):
    """Delta nets run on our rule, as on Hopper. Where it has no kernel, its reference runs."""
    monkeypatch.setattr("fp8lora.interop.delta_rule.why_borrowed", lambda net: None)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
