"""Attention for cards whose matrix units are faster on narrow numbers: fp16 sums, and 8-bit integers."""
