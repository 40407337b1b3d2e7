"""Import Aule with each private name of torch missing in turn, and check its attention.

python without_private_names.py. torch needs these names itself, so each is hidden only from Aule's import.
"""

import importlib
import operator
import sys

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.testing import assert_close

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def import_without(name):
    """Aule's ops are registered once for a process, so the last import's are dropped first."""
    for module in [module for module in sys.modules if module.startswith("aule_kernels")]:
        if library := getattr(sys.modules.pop(module), "_library", None):
            library._destroy()
    path, _, last = f"torch.{name}".rpartition(".")
    owner = operator.attrgetter(path)(sys.modules[__name__])
    own = vars(owner).get(last)
    if own is not None:
        delattr(owner, last)
    assert not hasattr(owner, last)
    try:
        # This module is the only one that reads them.
        spec = importlib.util.spec_from_file_location("aule_kernels.platform.torch_private", TORCH_PRIVATE)
        private = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(private)
    finally:
        if own is not None:
            setattr(owner, last, own)
    return importlib.import_module("aule_kernels")


def assert_attention_is_right(aule):
    leaves = torch.randn(3, 2, 2, 300, 64, device=DEVICE, requires_grad=True)
    sdpa, want = aule.scaled_dot_product_attention, torch_sdpa(*leaves)
    for backend in ("triton" if DEVICE == "cuda" else "cpu", "torch"):
        with aule.configure(backend=backend, fallback=False), aule.record() as report:
            assert_close(got := sdpa(*leaves), want)
            assert report.calls == {backend: 1}
            gradients = (torch.autograd.grad(out.square().sum(), leaves, retain_graph=True) for out in (got, want))
            assert_close(*gradients)
            plain = leaves.detach()
            assert_close(torch.vmap(sdpa)(*plain[:, None])[0], want)
            assert_close(make_fx(lambda q, k, v: sdpa(q, k, v))(*plain * 2)(*plain), want)
            assert_close(torch.ops.aule.plain_attention(*plain, None, None, "{}"), want)
            with torch.autocast(DEVICE, torch.bfloat16):
                assert sdpa(*plain).dtype == torch.bfloat16


if __name__ == "__main__":
    from aule_kernels.platform import torch_private

    TORCH_PRIVATE = torch_private.__file__
    for name in list(torch_private.NAMES):
        assert_attention_is_right(import_without(name))
        print(f"right without {name}")
