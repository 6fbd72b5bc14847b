"""The device "tf32": the CPU, with products that round their inputs as a GPU's TF32 mode does.

After `pip install examples/tf32_device`, `model.to("tf32")` shows what that mode does to a model.
"""

import ctypes

import numpy as np

import minifw
from minifw.extension import Backend, Plan, host_array

DROPPED_BITS = 13  # of float32's 23 after the point


def rounded(array):
    bits = array.view(np.uint32) + (1 << DROPPED_BITS - 1)
    return np.where(np.isfinite(array), (bits >> DROPPED_BITS << DROPPED_BITS).view("f4"), array)


def plan_matmul(backend, signature):
    """A planner sees only layouts. It returns None for what it does not take."""
    (a, b, bias), (out,) = signature.inputs, signature.outputs
    if a.dtype is not minifw.float32:
        return None

    def launch(pointers):
        product = rounded(host_array(pointers[0], a)) @ rounded(host_array(pointers[1], b))
        shift = 0 if bias is None else host_array(pointers[2], bias)
        host_array(pointers[3], out)[...] = product + shift

    return Plan(launch)


class Tf32Backend(Backend):
    runs_references = True  # NumPy can read this memory, so it runs the ops that have no planner

    def __init__(self, device):
        self.device = device
        self.planners = {"matmul": plan_matmul}

    def allocate(self, nbytes):
        memory = np.empty(nbytes, np.uint8)
        return memory, memory.ctypes.data

    def upload(self, pointer, array):
        ctypes.memmove(pointer, array.ctypes.data, array.nbytes)

    def download(self, pointer, array):
        ctypes.memmove(array.ctypes.data, pointer, array.nbytes)

    def copy(self, target, source, nbytes):
        ctypes.memmove(target, source, nbytes)

    def synchronize(self):
        pass
