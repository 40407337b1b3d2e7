import ctypes
import os
from pathlib import Path

import pytest
import torch

# Triton reads this when it is imported. With no GPU, its interpreter runs the portable kernels.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
for name in [name for name in os.environ if name.startswith("AULE_") and not name.startswith("AULE_TEST_")]:
    del os.environ[name]

# With no GPU, a software driver runs the shaders. scripts/vulkan_tools.sh installs it.
VULKAN_TOOLS = Path(__file__).parent.parent / ".cache/vulkan"
if not torch.cuda.is_available() and VULKAN_TOOLS.exists():
    ctypes.CDLL(str(VULKAN_TOOLS / "lib/libvulkan.so.1"))
    os.environ["VK_DRIVER_FILES"] = str(next(VULKAN_TOOLS.glob("share/vulkan/icd.d/lvp_*.json")))
    os.environ["VK_LAYER_PATH"] = str(VULKAN_TOOLS / "share/vulkan/explicit_layer.d")
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(VULKAN_TOOLS / "loader"), os.getenv("LD_LIBRARY_PATH")]))

from aule_kernels import dispatch, errors, routing, settings


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the exhaustive sweeps, not a sample of them")


def pytest_collection_modifyitems(config, items):
    unwanted = [item for item in items if item.get_closest_marker("full") and not config.getoption("--full")]
    config.hook.pytest_deselected(items=unwanted)
    items[:] = [item for item in items if not item.get_closest_marker("full") or config.getoption("--full")]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    dispatch.forget_routes()
    routing._failures.clear()
    errors._said.clear()
    settings.environment.cache_clear()


@pytest.fixture
def full(request):
    return request.config.getoption("--full")
