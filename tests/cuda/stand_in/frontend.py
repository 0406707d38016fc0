"""cuDNN. The real frontend builds real plans, for an H100; NumPy then does what the graph says, on the raw pointers.

Attention is validated and lowered by the real frontend too. Its engines need a driver, so its one plan is imitated.
"""

import functools
import json
import math

import cudnn
import numpy as np

from tests.cuda.stand_in import attention, convolutions, machine

H100 = {
    "deviceName": "NVIDIA H100",
    "deviceVer": 900,
    "driverVer": 13000,
    "cudaDeviceId": 0,
    "pciDeviceId": 0,
    "multiProcessorCount": 132,
    "smCountOrigin": 0,
    "maxCtasPerSM": 32,
    "maxThreadsPerSM": 2048,
    "warpSize": 32,
    "maxThreadsPerBlock": 1024,
    "maxBlockSize": [1024, 1024, 64],
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "maxSharedMemoryPerBlock": 49152,
    "maxSharedMemoryPerBlockOptin": 232448,
    "reservedSharedMemoryPerBlock": 1024,
    "oversizedSharedMemoryPerBlock": 0,
    "maxRegistersPerSM": 65536,
    "regsPerBlock": 65536,
    "isTccDriver": 0,
    "totalGlobalMem": 85017493504,
    "l2CacheSize": 52428800,
    "memoryBusWidth": 5120,
    "supportCoopLaunch": 1,
    "smClockRateKHz": 1980000,
    "memClockRateKHz": 2619000,
}
DATA_TYPES = {"HALF": "float16", "BFLOAT16": "uint16", "FLOAT": "float32", "INT32": "int32", "INT64": "int64"}
RealGraph, streams = cudnn.pygraph, {}


class Graph(RealGraph):
    EVENT = "convolution"

    def __init__(self, handle, **options):
        assert handle in streams
        super().__init__(**options, device_property=cudnn.create_device_properties(json.dumps(H100)), sm_version=90)
        self.deselected = set()
        machine.events["graph"] += 1

    def build_operation_graph(self):
        super().build_operation_graph()
        if self.nodes[0].node_type.name.startswith("SDPA"):
            self.__class__ = AttentionGraph

    def deselect_numeric_notes(self, notes):
        self.deselected |= set(notes)
        return super().deselect_numeric_notes(notes)

    def _barred_indices(self):
        machine.events["scan"] += 1
        return super()._barred_indices()

    def execute(self, pointers, workspace, handle):
        machine.checkCall(RealGraph.execute, (self, pointers, workspace), ["handle"])
        assert self._is_built
        assert (handle % machine.GPUS, streams[handle]) == (machine.current(), machine.stream())
        assert all(type(address) is int and address % 16 == 0 for address in (*pointers.values(), workspace))
        machine.events[self.EVENT] += 1
        machine.settings["lastWorkspace"] = size = self.get_workspace_size()
        machine.enqueue(functools.partial(self._compute, dict(pointers), workspace, size))

    @np.errstate(all="ignore")
    def _compute(self, pointers, workspace, size):
        if size:
            machine.at(workspace, size, None, np.uint8)[: machine.GUARD] = machine.POISON  # It is written to.
        (node,) = self.nodes
        assert pointers.keys() == {tensor.get_uid() for tensor in (*node.inputs.values(), *node.outputs.values())}
        arrays = ({name: _behind(x, pointers) for name, x in ports.items()} for ports in (node.inputs, node.outputs))
        self._imitate(node, *arrays)

    def _imitate(self, node, inputs, outputs):
        convolutions.compute(node, inputs, outputs, cudnn.numerical_note.TENSOR_CORE not in self.deselected)


class AttentionGraph(Graph):
    EVENT = "sdpa"

    def create_execution_plans(self, modes):
        self._isPlanned = True

    def get_execution_plan_count(self):
        return int(self._isPlanned)

    def build_plan_at_index(self, index):
        assert index < self.get_execution_plan_count()
        self._is_built = True

    def get_workspace_size_plan_at_index(self, index):
        return self.get_workspace_size()

    def get_workspace_size(self):
        """The deterministic backward pass keeps the scores' gradients, in 16 bits."""
        (node,) = self.nodes
        scores = math.prod(node.inputs["q"].get_dim()[:3]) * node.inputs["k"].get_dim()[2]
        return 2 * scores * node.params.get("use_deterministic_algorithm", False)

    def _imitate(self, node, inputs, outputs):
        attention.compute(node.params, inputs, outputs)


def _behind(tensor, pointers):
    dtype = np.dtype(DATA_TYPES[tensor.get_data_type().name])
    strides = np.array(tensor.get_stride()) * dtype.itemsize
    return machine.at(pointers[tensor.get_uid()], tensor.get_dim(), strides, dtype)


def createHandle():
    streams[handle := (len(streams) + 1) * machine.GPUS + machine.current()] = None
    return handle


def setStream(handle, stream):
    streams[handle] = stream


def install():
    cudnn.pygraph, cudnn.create_handle, cudnn.set_stream = (
        Graph,
        createHandle,
        machine.likeReal(cudnn.set_stream, setStream),
    )
