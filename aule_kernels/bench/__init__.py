"""Benchmarks: Aule against torch, interleaved in one run, after the results are checked."""
