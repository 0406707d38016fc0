"""cuDNN. The real frontend builds real plans, for an H100; NumPy then does what the graph says, on the raw pointers."""

import functools
import itertools
import json

import cudnn
import numpy as np

from tests.cuda.stand_in import library, machine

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
DATA_TYPES = {cudnn.data_type.HALF: np.dtype(np.float16), cudnn.data_type.FLOAT: np.dtype(np.float32)}
ROLES = {
    "CONV_FPROP": ("image", "weight", None),
    "CONV_DGRAD": (None, "filter", "loss"),
    "CONV_WGRAD": ("image", None, "loss"),
}
RealGraph, streams = cudnn.pygraph, {}


class Graph(RealGraph):
    def __init__(self, handle, **options):
        assert handle in streams
        super().__init__(**options, device_property=cudnn.create_device_properties(json.dumps(H100)), sm_version=90)
        self.deselected = set()
        machine.events["graph"] += 1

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
        machine.events["convolution"] += 1
        machine.settings["lastWorkspace"] = size = self.get_workspace_size()
        machine.enqueue(functools.partial(self._compute, dict(pointers), workspace, size))

    def _compute(self, pointers, workspace, size):
        if size:
            machine.at(workspace, size, None, np.uint8)[: machine.GUARD] = machine.POISON  # It is written to.
        (node,) = self.nodes
        (result,) = node.outputs.values()
        roles = ROLES[node.node_type.name]
        arrays = [_behind(node.inputs[role] if role else result, pointers) for role in roles]
        rounds = arrays[0].dtype == np.float32 and cudnn.numerical_note.TENSOR_CORE not in self.deselected
        operands = [
            np.zeros(x.shape) if not role else library.asTF32(x) if rounds else x
            for x, role in zip(arrays, roles, strict=True)
        ]
        with np.errstate(all="ignore"):
            arrays[roles.index(None)][...] = convolve(*operands, roles.index(None), node.params)


def _behind(tensor, pointers):
    dtype = DATA_TYPES[tensor.get_data_type()]
    return machine.at(
        pointers[tensor.get_uid()], tensor.get_dim(), np.array(tensor.get_stride()) * dtype.itemsize, dtype
    )


def convolve(x, w, y, wanted, window):
    """Of x, w and y, number `wanted` from the other two: one product for each place in the window."""
    groups, pads = x.shape[1] // w.shape[1], window["padding"]
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *zip(pads, pads, strict=True)])
    images = padded.reshape(len(x), groups, -1, *padded.shape[2:])
    filters = w.astype(float, order="C").reshape(groups, -1, *w.shape[1:])
    outputs = y.astype(float, order="C").reshape(len(y), groups, len(w) // groups, -1)

    for place in itertools.product(*map(range, w.shape[2:])):
        axes = zip(place, window["dilation"], window["stride"], y.shape[2:], strict=True)
        tap = images[..., *(slice(k * gap, k * gap + count * step, step) for k, gap, step, count in axes)]
        columns, weights = tap.reshape(*tap.shape[:3], -1), filters[..., *place]
        if wanted == 0:
            tap += (weights.mT @ outputs).reshape(tap.shape)
        elif wanted == 1:
            weights += (outputs @ columns.mT).sum(axis=0)
        else:
            outputs += weights @ columns
    inner = images.reshape(padded.shape)[
        ..., *(slice(pad, pad + size) for pad, size in zip(pads, x.shape[2:], strict=True))
    ]
    return [inner, filters.reshape(w.shape), outputs.reshape(y.shape)][wanted]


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
