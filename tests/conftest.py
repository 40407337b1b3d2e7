import ctypes
import math
import os
import zlib
from fnmatch import fnmatch
from pathlib import Path

import pytest

# With no GPU, a software driver runs the shaders, under the validation layers. scripts/vulkan_tools.sh installs
# them. They need a newer C++ library than the one that torch would load, so this comes first.
VULKAN_TOOLS = Path(__file__).parent.parent / ".cache/vulkan"
for library in sorted(VULKAN_TOOLS.glob("loader/*")):
    ctypes.CDLL(str(library.resolve()))
# Two workers share the cores, so an idle thread that spins takes the other's time.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4")

import torch

if VULKAN_TOOLS.exists():
    search_path = [str(VULKAN_TOOLS / "loader"), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, search_path))
    os.environ["VK_LAYER_PATH"] = str(VULKAN_TOOLS / "share/vulkan/explicit_layer.d")
    os.environ.update(VK_INSTANCE_LAYERS="VK_LAYER_KHRONOS_validation", VK_LAYER_VALIDATE_SYNC="1")
    if not torch.cuda.is_available():
        os.environ["VK_DRIVER_FILES"] = str(next(VULKAN_TOOLS.glob("share/vulkan/icd.d/lvp_*.json")))
# Triton reads this when it is imported. With no GPU, its interpreter runs the portable kernels.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
for name in [
    name for name in os.environ if name.startswith("AULE_") and not name.startswith(("AULE_TEST_", "AULE_STAND_IN"))
]:
    del os.environ[name]

import hypothesis
from support import interpreter

from aule_kernels.backends.triton.runtime.card import standing_in
from aule_kernels.core import errors, settings
from aule_kernels.dispatch import cache, hot_path, kv_cache, prologue, routing
from aule_kernels.dispatch.trials import check, compiling, kv_cache_check, postponed, race
from aule_kernels.integrations.diffusers import fusion

if not torch.cuda.is_available():
    interpreter.quicken()

# Seeded, so that a failure repeats. Each test sets its own number of examples.
hypothesis.settings.register_profile(
    "aule", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("aule")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the exhaustive sweeps, not a sample of them")


def pytest_terminal_summary(terminalreporter):
    if standing_in() and torch.cuda.is_available():
        terminalreporter.write_line(f"Triton ran on {torch.cuda.get_device_name()}{standing_in()}")


def is_sampled(item):
    """Triton's interpreter and the software Vulkan driver are slow, so they run each case in one dtype, by its name."""
    if item.get_closest_marker("full"):
        return False
    if (sample := item.get_closest_marker("sampled")) and not any(fnmatch(item.callspec.id, p) for p in sample.args):
        return False
    given = getattr(getattr(item, "callspec", None), "params", {})
    target, dtype = given.get("target"), given.get("dtype")
    if not getattr(target, "slow", False):
        return True
    if target.kernel.name == "matrix":  # in fp16 only, and a wide head takes up to minutes to compile
        return given.get("head_dim", 0) <= 80
    dtypes = [torch.float16, torch.bfloat16] + [torch.float32] * ("approximate" not in item.path.name)
    case = item.name.replace(str(dtype).removeprefix("torch."), "")
    return dtype is None or dtype == dtypes[zlib.crc32(case.encode()) % len(dtypes)]


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if not is_sampled(item)])
        items[:] = filter(is_sampled, items[:])
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def fresh_state(capfd, monkeypatch, tmp_path_factory, request):
    torch.manual_seed(0)
    monkeypatch.setenv("AULE_CACHE_DIR", str(tmp_path_factory.getbasetemp() / f"cache-{id(request.node)}"))
    with compiling.patiently():
        yield
    compiling._jobs.clear()
    cache._known.clear()
    postponed._retries.clear()
    hot_path.forget_routes()
    kv_cache._routes.clear()
    prologue._routes.clear()
    fusion._kinds.clear()
    routing._failures.clear()
    errors._said.clear()
    settings.environment.cache_clear()
    ctypes.CDLL(None).fflush(None)
    printed = "".join(capfd.readouterr())
    assert "Validation " not in printed, printed


@pytest.fixture(autouse=True)
def unchecked(request, monkeypatch):
    """Races are always real. First-use checks, which take seconds each without a GPU, need the `trials` mark."""
    if not request.node.get_closest_marker("trials"):
        monkeypatch.setattr(check, "_subject", lambda *_: None)
        monkeypatch.setattr(kv_cache_check, "is_passed", lambda *_, **__: True)


@pytest.fixture(autouse=True)
def steady(request, monkeypatch):
    """The other worker's load would postpone races at random. Tests of that rule have the `noise` mark."""
    if not request.node.get_closest_marker("noise"):
        monkeypatch.setattr(race, "MAX_REGRET", math.inf)
        monkeypatch.setattr(race, "QUIET_SECONDS", math.inf)


@pytest.fixture
def full(request):
    return request.config.getoption("--full")
