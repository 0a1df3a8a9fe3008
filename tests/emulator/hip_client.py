"""Plays torch's part in a child process: it owns the memory and the streams, and calls our core.

It serves StandIn.connect over stdin and stdout, and does not import torch, so it starts quickly.
"""

import ctypes
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

from torch_fpx_backend._native import core

OUT = "out"


class Read(NamedTuple):
    """A kernel's microseconds with its operand in the cache and not, and the host's before it."""

    operand: str
    warm: int
    cold: int
    host: int = 0


class Client:
    def __init__(self):
        self._hip = ctypes.CDLL(os.environ["FPX_HIP"])
        self._held = []

    def status(self, name, *arguments):
        words = [ctypes.c_void_p(a) if isinstance(a, int) else a for a in arguments]
        return getattr(self._hip, name)(*words)

    def call(self, name, *arguments):
        """Returns the integer that the function wrote through the argument OUT."""
        out = ctypes.c_uint64()
        if status := self.status(name, *(ctypes.byref(out) if a == OUT else a for a in arguments)):
            raise OSError(f"{name} returned {status}")
        return out.value

    def hold(self, data):
        """Returns the address of a copy in host memory."""
        self._held.append(ctypes.create_string_buffer(data, len(data)))
        return ctypes.addressof(self._held[-1])

    def peek(self, address, size):
        return ctypes.string_at(address, size)

    def upload(self, data):
        address = self.call("hipMalloc", OUT, len(data))
        self.call("hipMemcpyHtoDAsync", address, data, len(data), 0)
        self.call("hipStreamSynchronize", 0)
        return address

    def download(self, address, size, stream):
        host = self.hold(bytes(size))
        self.call("hipMemcpyDtoHAsync", host, address, size, stream)
        self.call("hipStreamSynchronize", stream)
        return self.peek(host, size)

    def target(self, device):
        return core.Gpu.get(core.Vendor.amd, device).target.name

    def launch_fused(self, device, problem, *arguments):
        core.Gpu.get(core.Vendor.amd, device).launch_fused(core.Problem(*problem), *arguments)

    def plan(self, problem, tokens):
        plan = core.Gpu.get(core.Vendor.amd, 0).known_plan(core.Problem(*problem), tokens, False)
        return plan.path, plan.reason

    def plan_timed(self, problem, tokens, costs, autotune=False, stream=0):
        """A path or a config costs microseconds, or a list of Reads. With none it cannot run."""
        runs = []

        def run(path, config):
            runs.append(path)
            cost = costs.get(config, costs[path])
            for read in [Read("weight", cost, cost)] if isinstance(cost, int) else cost or []:
                self.call("standInRead", self._operands[read.operand], *read[1:], stream)
            return cost is not None

        gpu, x = core.Gpu.get(core.Vendor.amd, 0), self._operands["x"]
        plan = gpu.plan_timed(core.Problem(*problem), tokens, run, autotune, stream, x, 64)
        return plan.config if autotune else plan.path, plan.reason, len(runs)

    @cached_property
    def _operands(self):
        return {name: self.call("hipMalloc", OUT, 64) for name in ("x", "weight")}

    def spend_on_timing(self, seconds):
        core.spend_on_timing(seconds)

    def count(self, activity):
        return core.activity().get(activity, [0])[0]

    def find_fault(self, problem, kind):
        gpu = core.Gpu.get(core.Vendor.amd, 0)
        sources = core.emit_all(core.Problem(*problem), gpu.target)
        return gpu.find_fault(next(s for s in sources if dict(s.properties)["kernel"] == kind))

    def find_fault_in_gather(self, problem):
        gpu = core.Gpu.get(core.Vendor.amd, 0)
        return gpu.find_fault(core.emit_gather(core.Problem(*problem), gpu.target))

    def find_experts_fault(self, problem, size_m, kind):
        gpu = core.Gpu.get(core.Vendor.amd, 0)
        plans = core.emit_plans(core.experts_problem(*problem), gpu.target, size_m)
        sources = (source for plan in plans for source in plan.kernels)
        return gpu.find_fault(next(s for s in sources if dict(s.properties)["kernel"] == kind))

    def find_requantizing_fault(self, *problem):
        gpu = core.Gpu.get(core.Vendor.amd, 0)
        return gpu.find_fault(core.emit_requantize(*problem, gpu.target))

    def find_fault_in_rounding(self, widths, rounded, norm):
        gpu = core.Gpu.get(core.Vendor.amd, 0)
        source = core.emit_round_tokens("float16", widths, rounded, gpu.target, norm, bool(norm))
        return gpu.find_fault(source)

    def on_new_thread(self, method, *arguments):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(getattr(self, method), *arguments).result()


def serve():
    client = Client()
    while sys.stdin.buffer.peek(1):
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            result = getattr(client, method)(*arguments)
        except Exception as error:  # the test's process raises it
            result = error
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
