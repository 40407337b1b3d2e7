"""FlashAttention in plain Triton, for any NVIDIA or AMD GPU with matrix units."""
