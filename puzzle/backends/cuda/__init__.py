"""The tuned kernels for NVIDIA GPUs. They take float32 and float16, and compute in float32."""

__all__: list[str] = []
