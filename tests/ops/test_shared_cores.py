"""torch's threads stop spinning while they lack cores."""

import os

import pytest
from support.cache_entries import run_child

PROGRAM = """
import logging, os, time
cores = sorted(os.sched_getaffinity(0))[:2]
os.sched_setaffinity(0, cores)
import torch, torch_fpx_backend

def threads():
    return {*map(int, os.listdir("/proc/self/task"))}

logging.getLogger("torch_fpx_backend.kernels").setLevel("INFO")
logging.basicConfig()
torch.set_num_threads(2)
layer, x = torch.nn.Linear(512, 512, bias=False), torch.randn(1, 512)
torch_fpx_backend.quantize_(layer)
expected, usual = layer(x), threads()

# libgomp still counts two cores, as it would if another process took one.
for thread in usual:
    os.sched_setaffinity(thread, cores[:1])
for _ in range(500):
    assert torch.equal(layer(x), expected)
    if idle := threads() - usual:
        break
print(len(idle))
deadline = time.monotonic() + 60
while threads() & idle and time.monotonic() < deadline:
    time.sleep(0.1)
print(len(threads() & idle), torch.get_num_threads())
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_idle_teams_come_with_the_stalls_and_go_again():
    unset = dict.fromkeys(("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "OMP_NUM_THREADS"))
    output, errors = run_child(PROGRAM, **unset)
    assert output.split() == ["4", "0", "2"]
    assert sum("cores are shared" in line for line in errors) == 1
