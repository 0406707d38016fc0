"""Benchmarks. `python -m benchmarks` times training steps beside PyTorch."""
