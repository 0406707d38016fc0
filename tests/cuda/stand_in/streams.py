"""Streams and their capture. A graph has the arguments of its work as they were then, and none of its memory."""

import itertools

from cupy.cuda import runtime

from tests.cuda.stand_in import machine

_pointers = itertools.count(3)  # The lower ones stand for default streams.


class Stream:
    def __init__(self, non_blocking=False):
        assert non_blocking, "a blocking stream's capture fails if any thread uses the default stream"
        self.ptr, self._gpu = next(_pointers), machine.current()

    def __enter__(self):
        assert self._gpu == machine.current(), "a stream is not of the current GPU"
        self._before = machine.stream()
        machine.useStream(self.ptr)
        return self

    def __exit__(self, *_):
        machine.useStream(self._before)

    def begin_capture(self):
        assert self.ptr not in machine.captures
        machine.captures[self.ptr] = []

    def end_capture(self):
        if (nodes := machine.captures.pop(self.ptr, None)) is None:
            raise runtime.CUDARuntimeError(machine.CAPTURE_INVALIDATED)
        machine.events["capture"] += 1
        return Graph(nodes)


class Graph:
    def __init__(self, nodes):
        self._nodes, self._gpu = nodes, machine.current()

    def launch(self):
        assert self._gpu == machine.current(), "a graph is not of the current GPU"
        assert not machine.isCapturing()
        machine.events["graph launch"] += 1
        for node in self._nodes:
            node()
