"""Reading an ONNX file as a net. Each family of operators has a file with a table of `RULES`."""

__all__: list[str] = []
