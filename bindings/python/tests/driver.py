"""Just enough of a GPU array library, over the CUDA driver. Only a forked rank may use it."""

import ctypes
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np

_context = None


def call(name, *arguments):
    if _context:  # Like PyTorch, it works on any thread.
        ctypes.CDLL("libcuda.so.1").cuCtxSetCurrent(_context)
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert status == 0, f"{name} returned {status}"


def make(name, *arguments):
    call(name, byref(handle := c_void_p()), *arguments)
    return handle


def use(device):
    global _context
    call("cuInit", 0)
    _context = make("cuDevicePrimaryCtxRetain", device)


class Event:
    def __init__(self, stream):
        self.handle = make("cuEventCreate", 2)
        call("cuEventRecord", self.handle, stream.handle)

    def query(self):
        call("cuCtxSetCurrent", _context)
        return ctypes.CDLL("libcuda.so.1").cuEventQuery(self.handle) == 0


class Stream:
    """It has the methods of PyTorch's. It does not wait for the default stream."""

    def __init__(self, device=None, priority=0):
        self.handle = make("cuStreamCreate", 1)
        self.cuda_stream = self.handle.value

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        call("cuStreamWaitEvent", self.handle, event.handle, 0)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Array:
    """Its values arrive late, on `stream`, so a call that is not ordered there reads garbage."""

    def __init__(self, values, stream):
        self.like = values
        self.stream = stream
        self.size = c_size_t(values.nbytes)
        self.address = c_uint64(make("cuMemAlloc_v2", self.size).value)
        pinned = make("cuMemHostAlloc", self.size, 0)
        ctypes.memmove(pinned, values.ctypes.data, values.nbytes)
        call("cuMemcpyHtoDAsync_v2", self.address, pinned, self.size, stream.handle)

    def read(self):
        values = np.empty_like(self.like)
        call(
            "cuMemcpyDtoHAsync_v2", c_void_p(values.ctypes.data), self.address, self.size, self.stream.handle
        )
        call("cuStreamSynchronize", self.stream.handle)
        return values

    def interface(self, **changes):
        """An object that has the CUDA array interface, and nothing else."""
        known = {"data": (self.address.value, False), "stream": self.stream.cuda_stream, "version": 3}
        known |= {"shape": self.like.shape, "typestr": self.like.dtype.str}
        return type("Foreign", (), {"__cuda_array_interface__": known | changes})()

    def dlpack(self):
        """An object that has DLPack, and nothing else. NumPy makes the capsule, and we move it to the GPU."""

        def export(_, stream, **keywords):
            call("cuStreamWaitEvent", c_void_p(stream), self.stream.record_event().handle, 0)
            capsule = self.like.__dlpack__(**keywords)
            pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
            managed = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
            (c_uint64 * 2).from_address(managed + 32)[:] = self.address.value, 2
            return capsule

        return type("Foreign", (), {"__dlpack__": export, "__dlpack_device__": lambda _: (2, 0)})()
