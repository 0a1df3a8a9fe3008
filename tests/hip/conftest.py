"""The first device of the real HIP runtime. torch only makes operands and references on the CPU."""

import ctypes

import pytest
import torch
from emulator.device_linear import raw_bytes
from emulator.hip_client import OUT, Client
from support.linear_case import split_fields

from torch_fpx_backend._native import core

# It lies before and after each tensor. Every float type but the FNUZ ones reads it as NaN.
GUARD = b"\xff" * 4096
ALIGNMENT = 256
BLOCKING_SYNC = 4  # hipDeviceScheduleBlockingSync


class Device:
    """`fields` names the 64-bit fields of a kernel's struct, in order: tensors, integers and None.

    A launch copies the tensors to the device, and `outputs` back. All else must stay as it was.
    """

    def __init__(self):
        self.hip = Client()
        # By default a wait spins, which takes a core from an emulated device.
        self.hip.call("hipSetDeviceFlags", BLOCKING_SYNC)
        self.gpu = core.Gpu.get(core.Vendor.amd, 0)
        self.target = self.gpu.target
        self.stream = self.hip.call("hipStreamCreate", OUT)

    def run(self, launch, fields, outputs):
        """`launch` takes the fields as integers, and queues its work on our stream."""
        memory, offsets = bytearray(GUARD), {}
        for name, tensor in fields.items():
            if torch.is_tensor(tensor):
                offsets[name] = len(memory)
                memory += raw_bytes(tensor)
                memory += GUARD + GUARD[: -len(memory) % ALIGNMENT]
        start = self.hip.upload(bytes(memory))
        addresses = {name: start + offset for name, offset in offsets.items()}
        launch([value or 0 for value in (fields | addresses).values()])
        after = self.hip.download(start, len(memory), self.stream)
        self.hip.call("hipFree", start)

        for name, offset in offsets.items():
            if any(fields[name] is output for output in outputs):
                written = slice(offset, offset + fields[name].nbytes)
                memory[written] = after[written]
                ctypes.memmove(fields[name].data_ptr(), after[written], fields[name].nbytes)
        strays = [i for i, (old, new) in enumerate(zip(memory, after, strict=True)) if old != new]
        assert not strays, f"byte {strays[0]} is no output's, and the tensors start at {offsets}"

    def run_fused(self, case, source):
        """Returns the outputs of a LinearCase."""
        kernel = self.gpu.load_unchecked(source)

        def launch(words):
            *arguments, extras = split_fields(words[1:])
            self.gpu.launch(kernel, *arguments, self.stream, extras, scratch=words[0])

        outputs = case.poisoned_outputs()
        partials = torch.full((source.schedule(case.tokens).scratch_bytes // 4,), torch.nan)
        fields = {"partials": partials if len(partials) else None} | case.arguments(outputs)
        self.run(launch, fields, [*outputs, partials])
        return outputs

    def run_plain(self, source, size, fields):
        """Fills fields["out"]. `size` is as in KernelSource.grid.

        Gpu.launch takes only a fused kernel's struct. So our driver launches this kernel in its
        first-use check, and the same binary is then launched on the test's operands from here.
        """
        assert self.gpu.find_fault(source) == ""
        module = self.hip.call("hipModuleLoadData", OUT, core.build(source).entry.binary)
        function = self.hip.call("hipModuleGetFunction", OUT, module, source.name.encode())
        shape = (*source.grid(size), 1, source.threads, 1, 1, source.shared_bytes)

        def launch(words):
            struct = (ctypes.c_int64 * len(words))(*words)
            parameters = (ctypes.c_void_p * 1)(ctypes.addressof(struct))
            self.hip.call("hipModuleLaunchKernel", function, *shape, self.stream, parameters, 0)

        self.run(launch, fields, [fields["out"]])


@pytest.fixture(scope="session")
def amd():
    try:
        runtime = core.Runtime(core.Vendor.amd)
    except core.LibraryNotFound:
        pytest.skip("needs the HIP runtime and an AMD GPU: install ROCm, or set FPX_HIP")
    if runtime.devices == 0:
        pytest.skip(f"needs an AMD GPU, and {runtime.path} finds none. {runtime.error}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FPX_HIP", runtime.path)
        return Device()
