"""Runs every batch once before anything changes, to check it and to see which layers it reaches."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.messages import shown_name
from ..._kinds.recognize import kind_of
from .runner import Runner, refusing

_PROBES = 4


@dataclass(frozen=True)
class Survey:
    groups: list[list[nn.Module]]  # of the layers that share all inputs, in the order of use
    calls: dict[str, Counter[nn.Module]]  # by the batch's name


def survey(runner: Runner, names: dict[nn.Module, str]) -> Survey:
    """Inputs are told apart by their values, as a compiled graph merges equal computations."""
    marks: dict[nn.Module, Tensor] = {}
    places: dict[nn.Module, int] = {}
    calls: dict[str, Counter[nn.Module]] = {}

    def watch(layer: nn.Module, args: tuple[Any, ...], _: object) -> None:
        places.setdefault(layer, next(steps))
        own_calls[layer] += 1
        if (x := args[0]).numel():
            projected = x.float() @ _probes(x.shape[-1]).to(x.device, non_blocking=True)
            mark = projected.reshape(-1, _PROBES).double().square().sum(0)
            marks[layer] = marks[layer] + mark if layer in marks else mark

    tables = [each for each in runner.model.modules() if type(each) is nn.Embedding]
    with runner.watching(names, watch), runner.before(tables, _check_indices):
        for batch in runner.each_batch("checking the batches"):
            own_calls = calls[batch.name] = Counter()
            steps = itertools.count()
            with refusing(f"the model cannot run {batch.name}"):
                runner.run(batch)
            for layer in own_calls:
                if layer in marks and not marks[layer].isfinite().all():
                    raise ValueError(f"{batch.name} gives {shown_name(names[layer])} NaN or Inf")
    if names and not marks:
        raise ValueError("no calibration batch reaches a layer that is to be quantized")

    groups: dict[object, list[nn.Module]] = defaultdict(list)
    for layer in sorted(marks, key=places.__getitem__):
        is_linear = kind_of(layer) == "linear"
        groups[(*marks[layer].tolist(),) if is_linear and marks[layer].any() else layer] += [layer]
    return Survey([*groups.values()], calls)


@cache
def _probes(size: int) -> Tensor:
    generator = torch.Generator().manual_seed(size)
    return torch.randn(size, _PROBES, generator=generator, dtype=torch.float32, device="cpu")


def _check_indices(table: Any, args: tuple[Any, ...]) -> None:
    """On a GPU, a bad one would end the process's use of it, and so lose the model."""
    if args and ((args[0] < 0) | (args[0] >= table.num_embeddings)).any():
        raise IndexError(f"an index is not among an embedding's {table.num_embeddings} rows")
