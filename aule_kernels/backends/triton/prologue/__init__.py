"""QK-norm, RoPE and the joining of streams in one pass. Triton itself is imported on first use."""
