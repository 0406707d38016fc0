"""Pictures of nets, filters and images."""

from puzzle.visual.drawing import drawNet
from puzzle.visual.pictures import drawFilters, drawImage, drawImages, loadImage
from puzzle.visual.whitening import whiten

__all__ = ["drawFilters", "drawImage", "drawImages", "drawNet", "loadImage", "whiten"]
