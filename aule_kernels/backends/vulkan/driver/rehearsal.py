"""Compile a shader and run it on zeros, in a process of its own. Only its survival counts."""

import pickle

from aule_kernels.backends.vulkan.driver import api, instance
from aule_kernels.backends.vulkan.driver.device import Device
from aule_kernels.backends.vulkan.driver.memory import Memory
from aule_kernels.backends.vulkan.driver.slot import Slot


def loses_the_device(request: str) -> bool:
    index, variant, piece = pickle.loads(bytes.fromhex(request))
    (adapter,) = (each for each in instance.adapters() if each.index == index)
    try:
        slot = Slot(device := Device(adapter), Memory)
        slot.reserve(piece.total_bytes, None)
        slot.memory.mapped[: piece.input_bytes] = bytes(piece.input_bytes)
        slot.bind(piece)
        for submit in piece.submits:
            slot.submit(device.pipeline(variant), piece, submit)
        slot.wait()
    except api.VulkanError as error:
        if not error.lost:
            raise
        return True
    return False
