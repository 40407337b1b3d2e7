"""The back end of last resort: it runs on any device that torch does."""

from collections.abc import Sequence

import torch

from aule_kernels.backends.base import Backend, Kernel, Status
from aule_kernels.backends.torch.fused import FUSED
from aule_kernels.backends.torch.tiles import TiledKernel
from aule_kernels.core.problem import Problem
from aule_kernels.core.settings import Settings

__all__ = ["FUSED", "TILES", "TorchBackend"]

TILES = TiledKernel()


class TorchBackend(Backend):
    name = "torch"

    def status(self, settings: Settings) -> Status:
        devices = ["cpu"]
        for kind in ("cuda", "xpu"):
            if (module := getattr(torch, kind, None)) and module.is_available():
                devices += [f"{kind}:{i} {module.get_device_name(i)}" for i in range(module.device_count())]
        devices += ["mps"] * torch.backends.mps.is_available()
        return Status(version=f"torch {torch.__version__}", devices=tuple(devices))

    def kernels(self, problem: Problem, settings: Settings) -> Sequence[Kernel]:
        return FUSED, TILES
