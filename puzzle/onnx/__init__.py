"""Writing a net as an ONNX model, and reading one as a net."""

from puzzle.errors import ExportError
from puzzle.onnx.exporter import export
from puzzle.onnx.importing.loader import load
from puzzle.onnx.importing.net import OnnxNet

__all__ = ["ExportError", "OnnxNet", "export", "load"]
