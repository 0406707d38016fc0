"""Writing a net as an ONNX model."""

__all__: list[str] = []
