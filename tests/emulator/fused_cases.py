"""What the tests of the fused kernels share."""

from dataclasses import replace

import torch
from emulator.launch import Kernel
from support.mutation import mutate

FAMILIES = ["gfx1030", "gfx1100", "gfx1201", "gfx90a", "gfx942", "gfx950", "gfx906", "gfx1010"]
KINDS = ["small_m", "tiled"]
DTYPES = ["float16", "bfloat16"]


def run(emulator, case, source, mutation=None):
    """Returns the outputs of a LinearCase, and the bank conflicts."""
    kernel = Kernel.generated(source)
    if mutation:
        kernel = replace(kernel, text=mutate(kernel.text, *mutation))
    outputs = case.poisoned_outputs()
    writable = [f"out {i}" for i in range(len(case.segments))]
    # The tiled kernel splits only some of its tiles.
    schedule = source.schedule(case.tokens, source.grid(case.tokens)[0] // 2)
    fields = case.arguments(outputs)
    if not schedule.scratch_bytes:
        return outputs, emulator.launch(kernel, schedule.grid, fields, writable)
    # Only the first launch may write the partial sums.
    partials = torch.full((schedule.scratch_bytes // 4,), torch.nan)
    fields = {"partials": partials, "is_reduction": 0, "whole": schedule.whole_tiles} | fields
    whole_outputs = writable if schedule.whole_tiles else []
    conflicts = emulator.launch(kernel, schedule.grid, fields, ["partials", *whole_outputs])
    emulator.launch(kernel, schedule.reduction, fields | {"is_reduction": 1}, writable)
    return outputs, conflicts


def verify(emulator, case, kind, target, config=None):
    outputs, conflicts = run(emulator, case, case.emit(kind, target, config))
    case.check(outputs)
    if kind == "tiled":
        assert [str(conflict) for conflict in conflicts if conflict.main_loop_cycles] == []
