"""Pictures of nets, filters and images."""

from puzzle.inspect.drawing import drawNet
from puzzle.inspect.pictures import drawFilters, drawImage, drawImages, loadImage, whiten

__all__ = ["drawFilters", "drawImage", "drawImages", "drawNet", "loadImage", "whiten"]
