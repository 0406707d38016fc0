"""Pictures of nets, filters and images."""

from puzzle.inspect.visual.drawing import drawNet
from puzzle.inspect.visual.pictures import drawFilters, drawImage, drawImages, loadImage
from puzzle.inspect.visual.whitening import whiten

__all__ = ["drawFilters", "drawImage", "drawImages", "drawNet", "loadImage", "whiten"]
