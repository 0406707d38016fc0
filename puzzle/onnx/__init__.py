"""Writing a net as an ONNX model."""

from puzzle.errors import ExportError
from puzzle.onnx.exporter import export

__all__ = ["ExportError", "export"]
