"""A slot's memory as torch sees it, and the copying of a piece's inputs into it."""

import math

import torch
from torch import Tensor

from aule_kernels.backends.vulkan import external
from aule_kernels.backends.vulkan.driver.device import Device
from aule_kernels.backends.vulkan.driver.memory import Memory
from aule_kernels.backends.vulkan.driver.work import Piece, Region
from aule_kernels.core.problem import Problem, Tensors


class TensorMemory(Memory):
    def __init__(self, device: Device, size: int, shared_with: torch.device | None) -> None:
        super().__init__(device, size, shared_with)
        try:
            # The tensor outlives this call, and one made in inference mode could not be written outside it.
            with torch.inference_mode(False):
                if shared_with is None:
                    self._bytes = torch.frombuffer(self.mapped, dtype=torch.uint8)
                else:
                    imported = external.Import(*self.export(), shared_with)
                    self._resources.callback(imported.close)
                    self._bytes = imported.bytes
        except BaseException:
            self.close()
            raise

    def view(self, region: Region, dtype: torch.dtype) -> Tensor:
        return self._bytes[region.offset : region.offset + region.size].view(dtype).view(region.shape)

    def _write(self, region: Region, rows: Tensor) -> None:
        target, columns = self.view(region, rows.dtype), rows.shape[3]
        if columns < region.shape[3]:
            target[..., columns:] = 0
        target[..., :columns] = rows.detach().to(target.device)

    def write_inputs(self, piece: Piece, problem: Problem, tensors: Tensors, lists: Tensor | None = None) -> None:
        """With `lists`, key and value are one table, and each batch entry lists its rows of that."""
        regions, of_keys = piece.regions, piece.of_keys if lists is None else ()
        self._write(regions.query, tensors.query[piece.of_queries])
        self._write(regions.key, tensors.key[of_keys])
        self._write(regions.value, tensors.value[of_keys])
        if lists is not None:
            self.view(regions.lists, torch.int32).copy_(lists[piece.of_keys[0], piece.of_keys[2]])
        if tensors.mask is not None:
            target = self.view(regions.mask, torch.float32)
            mask = tensors.mask.detach().expand(*problem.out_shape[:3], problem.keys)
            mask = mask[(*piece.of_queries, piece.of_keys[2])][tuple(map(slice, target.shape))].to(target.device)
            if mask.dtype == torch.bool:
                target.fill_(-math.inf).masked_fill_(mask, 0)
            else:
                target.copy_(mask)
