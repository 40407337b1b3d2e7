"""Vulkan itself: devices, memory and commands. Nothing here imports torch, so a rehearsal starts at once."""
