"""Modules made of modules."""

from puzzle.containers.container import Container
from puzzle.containers.graph import Graph
from puzzle.containers.model import Model
from puzzle.containers.parallel import Parallel
from puzzle.containers.sequential import Sequential
from puzzle.containers.to_graph import toGraph
from puzzle.errors import ContainerError, NodeError
from puzzle.node import Node

__all__ = ["Container", "ContainerError", "Graph", "Model", "Node", "NodeError", "Parallel", "Sequential", "toGraph"]
