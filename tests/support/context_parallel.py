"""Run under torchrun, with two processes: each model on both must match the same model on one."""

import copy
from unittest import mock

import pytest
import torch
from diffusers import ContextParallelConfig
from families import FAMILIES, run

import aule_kernels as aule


def parallel(model, **degree):
    model = aule.enable(copy.deepcopy(model), backend="cpu")
    # diffusers looks for an accelerator here, and the CPU is not one.
    with (
        mock.patch("torch._C._get_accelerator", lambda: torch.device("cpu")),
        mock.patch("torch.accelerator.device_count", lambda: 1),
    ):
        model.enable_parallelism(config=ContextParallelConfig(**degree))
    return model


torch.distributed.init_process_group("gloo")
torch.set_grad_enabled(False)
# Wan's cross-attention is not sharded, so a ring step adds a call for its self-attention alone.
for family, ulysses_calls, ring_calls in (("flux", 2, 4), ("wan", 4, 6)):
    stock, inputs = FAMILIES[family]()
    for degree, calls in (("ulysses_degree", ulysses_calls), ("ring_degree", ring_calls)):
        with aule.record() as report:
            got = run(parallel(stock, **{degree: 2}), inputs)
        torch.testing.assert_close(got, run(stock, inputs), atol=1e-5, rtol=0)
        assert report.calls == {"cpu": calls}, (family, degree, report.calls)

stock, inputs = FAMILIES["qwenimage"]()
with pytest.raises(aule.AuleError, match="ring attention does not pass the mask"):
    run(parallel(stock, ring_degree=2), inputs)
print("all match")
torch.distributed.destroy_process_group()
