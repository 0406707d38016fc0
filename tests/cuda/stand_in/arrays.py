"""CuPy's array, as strict as the real one or stricter.

Each function and method is listed here after a look at CuPy's own, for whether it makes the host wait.
"""

import functools
import itertools
import types

import cupy as real
import numpy as np

from tests.cuda.stand_in import machine, pools

FUNCTIONS = [
    "arange",
    "argsort",
    "asarray",
    "broadcast_arrays",
    "broadcast_to",
    "concatenate",
    "copyto",
    "count_nonzero",
    "empty_like",
    "expand_dims",
    "full_like",
    "may_share_memory",
    "moveaxis",
    "ones_like",
    "pad",
    "put_along_axis",
    "reshape",
    "searchsorted",
    "sort",
    "split",
    "stack",
    "take_along_axis",
    "where",
    "zeros_like",
]
METHODS = [
    "all",
    "any",
    "argmax",
    "argmin",
    "astype",
    "copy",
    "cumprod",
    "cumsum",
    "fill",
    "max",
    "mean",
    "min",
    "prod",
    "ravel",
    "repeat",
    "reshape",
    "sum",
    "swapaxes",
    "take",
    "transpose",
    "var",
    "view",
]
MERE_VIEWS = {"broadcast_to", "may_share_memory", "moveaxis", "swapaxes", "transpose", "view"}
KEEP_ORDER = {"astype", "copy", "empty_like", "full_like", "ones_like", "zeros_like"}
UFUNC_KEYWORDS = {"out", "dtype"}
SCATTERED_TYPES = set(map(np.dtype, ["int32", "uint32", "uint64", "float16", "float32", "float64"]))


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __array_priority__ = 100

    def __init__(self, values, gpu=None, base=None):
        self.values, self.gpu, self.base = values, machine.current() if gpu is None else gpu, base

    shape = property(lambda self: self.values.shape)
    dtype = property(lambda self: self.values.dtype)
    size = property(lambda self: self.values.size)
    ndim = property(lambda self: self.values.ndim)
    nbytes = property(lambda self: self.values.nbytes)
    strides = property(lambda self: self.values.strides)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))
    flags = property(lambda self: types.SimpleNamespace(c_contiguous=self.values.flags.c_contiguous))
    device = property(lambda self: types.SimpleNamespace(id=self.gpu))
    data = property(lambda self: types.SimpleNamespace(ptr=machine.expose(self.values, self.gpu)))

    @property
    def __cuda_array_interface__(self):
        return {**self.values.__array_interface__, "data": (self.data.ptr, False), "stream": 1}

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, **options):
        """No capsule, but something that only this stand-in's `from_dlpack` opens."""
        machine.checkCall(real.ndarray.__dlpack__, [self], options)
        return types.SimpleNamespace(**self.__cuda_array_interface__)

    def get(self):
        machine.refuseTransferInCapture()
        machine.wait()
        return self.values.copy()

    def set(self, arr):
        assert (type(arr), arr.shape, arr.dtype, self.flags.c_contiguous) == (np.ndarray, self.shape, self.dtype, True)
        machine.send(self.values, arr)

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __array__(self, *args, **kwargs):
        raise TypeError("CuPy allows no implicit conversion to a NumPy array")

    def __reduce__(self):
        raise TypeError("the stand-in's arrays are not copied or pickled")

    def __getitem__(self, index):
        parts = _index(index)
        isView = not any(isinstance(part, ndarray) for part in parts)
        return _run(lambda values, *parts: values[parts], (self, *parts), {}, isView=isView)

    def __setitem__(self, index, value):
        def assign(values, value, *parts):
            values[parts] = value

        parts = index if isinstance(index, tuple) else (index,)
        if isinstance(value, ndarray) and not any(isinstance(part, ndarray) for part in parts):
            target = self[index]
            isMemcpy = target.flags.c_contiguous and _form(target) == _form(value)
            _checkOverlap(value, target, isNoticed=not isMemcpy)
        _run(assign, (self, value, *_index(index)), {})

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        assert hasattr(real, ufunc.__name__), f"CuPy has no {ufunc.__name__}"
        if ufunc is np.matmul:
            machine.refuseCublasInCapture()
        assert kwargs.keys() <= UFUNC_KEYWORDS, kwargs
        # CuPy has reduceat too, but as differences of running sums.
        assert method == "__call__" or (ufunc is np.add and method == "at"), method
        assert method != "at" or inputs[0].dtype in SCATTERED_TYPES
        assert not any(isinstance(x, list | tuple) for x in inputs), "CuPy's ufuncs take no sequences"
        for source, target in itertools.product(inputs, kwargs.get("out", ())):
            if isinstance(source, ndarray) and isinstance(target, ndarray):
                _checkOverlap(source, target)
        result = _run(getattr(ufunc, method), inputs, kwargs)
        return kwargs["out"][0] if "out" in kwargs else result

    def __array_function__(self, function, kinds, args, kwargs):
        name = function.__name__
        assert name in FUNCTIONS, f"numpy.{name} is not known to work on CuPy's arrays"
        machine.checkCall(getattr(real, name), args, kwargs)
        if function is np.may_share_memory and len(set(map(_allocation, args))) > 1:
            return False
        return _run(function, args, kwargs, name in MERE_VIEWS, name in KEEP_ORDER)


def allocated(shape, dtype, strides=None):
    block = pools.allocator()(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    array = ndarray(block.asArray(shape, dtype, strides))
    array._block = block
    return array


def _method(name):
    def call(self, *args, **kwargs):
        machine.checkCall(getattr(real.ndarray, name), (self, *args), kwargs)
        return _run(getattr(np.ndarray, name), (self, *args), kwargs, name in MERE_VIEWS, name in KEEP_ORDER)

    return call


for _name in METHODS:
    setattr(ndarray, _name, _method(_name))
assert all(hasattr(real.ndarray, name) for name in dir(ndarray) if not name.startswith("_"))


def _index(index):
    parts = index if isinstance(index, tuple) else (index,)
    if any(isinstance(part, ndarray) and part.dtype == bool for part in parts):
        machine.wait()
    if any(isinstance(part, list) for part in parts):
        machine.refuseTransferInCapture()
    return parts if any(part is ... for part in parts) else (*parts, ...)


def _allocation(array):
    """CuPy's `data.mem.ptr`. An imported array's is its own address."""
    return (array if array.base is None else array.base).values.ctypes.data


def _form(array):
    return array.shape, array.strides, array.dtype


def _checkOverlap(source, target, isNoticed=True):
    """CuPy's kernels copy an input that overlaps their output, if it is of the same allocation. A memcpy does not."""
    isSame = source.values.ctypes.data == target.values.ctypes.data and _form(source) == _form(target)
    isCopied = isNoticed and _allocation(source) == _allocation(target)
    assert isSame or isCopied or not np.shares_memory(source.values, target.values), "CuPy would miss this overlap"


def _run(function, args, kwargs, isView=False, keepsOrder=False):
    arrays, fresh = [], []

    def unwrapped(item):
        if isinstance(item, np.ndarray):
            raise TypeError(f"a host array of shape {item.shape} was given to CuPy's {function.__name__}")
        if isinstance(item, list | tuple):
            return type(item)(map(unwrapped, item))
        if isinstance(item, ndarray):
            arrays.append(item)
            return item.values
        return item

    def wrapped(result):
        if isinstance(result, list | tuple):
            return type(result)(map(wrapped, result))
        fresh.append(None)
        if result is None or isinstance(result, bool):
            return result
        result = np.asarray(result)
        for array in arrays:
            if result is array.values and not isView:
                return array
            if machine.ownerOf(result) is machine.ownerOf(array.values):
                return ndarray(result, array.gpu, array if array.base is None else array.base)
        result = result.copy(order="K" if keepsOrder else "C")  # CuPy's results ignore the inputs' order.
        if pools.allocator() is pools.malloc and not isCaptured:
            return ndarray(result)
        array = allocated(result.shape, result.dtype, result.strides)
        fresh[-1] = array.values
        if not isCaptured:
            array.values[...] = result
        return array

    args, kwargs = unwrapped(args), {name: unwrapped(value) for name, value in kwargs.items()}
    isCaptured = machine.isCapturing() and not isView
    # Under capture it runs only to tell its results' shapes, and what it writes is undone.
    before = [(owner, owner.copy()) for owner in (machine.ownerOf(x.values) for x in arrays if isCaptured)]
    with np.errstate(all="ignore"):
        result = wrapped(function(*args, **kwargs))
    for values, copy in before:
        values[...] = copy
    if isCaptured:
        machine.enqueue(functools.partial(_again, function, args, kwargs, [x.values for x in arrays], fresh))
    if not isView and not (isinstance(result, ndarray) and result.base is not None and len(arrays) == 1):
        assert {array.gpu for array in arrays} <= {machine.current()}, "an array is not on the current GPU"
    arrays.clear()  # The functions above refer to themselves, and would hold the arrays until a garbage collection.
    return result


@np.errstate(all="ignore")
def _again(function, args, kwargs, operands, places):
    for values in operands + [place for place in places if place is not None]:
        machine.checkHeld(values)
    results = function(*args, **kwargs)
    for place, result in zip(places, results if isinstance(results, list | tuple) else [results], strict=True):
        if place is not None:
            place[...] = result
