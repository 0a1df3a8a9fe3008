"""Runs a model on the batches, and leaves it as it was."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..._base.messages import printable
from ..layer_choice import Choice
from .batches import Batch

# It gets the layer, its arguments in order, and its output, which it may replace.
Watcher = Callable[[nn.Module, tuple[Any, ...], Any], Any]

_LEAST_ROOM = 1 << 30


class Enough(BaseException):
    """A watcher ends a batch with this. A model's own `except Exception` lets it pass."""


class Runner:
    def __init__(self, model: nn.Module, batches: list[Batch]) -> None:
        self.model, self.batches = model, batches
        devices = (each.device for batch in batches for each in batch.tensors)
        gpu = next((each for each in devices if each.type != "cpu"), None)
        is_on_cpu = all(each.is_cpu for each in model.parameters())
        is_hooked = any(hasattr(module, "_hf_hook") for module in model.modules())
        # The GPU that a model on the CPU visits, a layer at a time.
        self.host = gpu if is_on_cpu and not is_hooked else None
        self._lent: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {}

    def run(self, batch: Batch) -> Any:
        """On copies, since a model may write to its input, and each batch runs several times."""
        _, args, kwargs = batch.cloned()
        try:
            return self.model(*args, **kwargs)
        finally:
            for layer in [*self._lent]:
                self._put_back(layer)

    def room(self, part: float) -> float:
        """The bytes that statistics may take, given this part of the model's size."""
        return max(_LEAST_ROOM, part * sum(each.nbytes for each in self.model.parameters()))

    def device_of(self, weight: Tensor) -> torch.device:
        return self.host or weight.device

    @contextmanager
    def prepared(self, chosen: list[Choice]) -> Iterator[None]:
        """While they are dense, the chosen layers are on the host GPU only for each call."""
        with ExitStack() as stack:
            for module in self.model.modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
            # Neither compiled code nor torch's fused encoder calls new hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            mha = torch.backends.mha
            stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            if self.host:
                stack.callback(self.model.cpu)
                self._move_to(self.host, {m for c in chosen for m in c.layers.values()}, stack)
            yield

    @contextmanager
    def differentiable(self) -> Iterator[None]:
        """Autograd saves no tensor that was made in inference mode, so aliases stand in."""
        with ExitStack() as stack:
            for module in self.model.modules():
                tables: tuple[Any, ...] = (module._parameters, module._buffers, vars(module))
                for table in tables:
                    for name, each in [*table.items()]:
                        if isinstance(each, Tensor) and each.is_inference():
                            stack.callback(table.__setitem__, name, each)
                            table[name] = _normal_alias(each)
            yield

    def _move_to(self, host: torch.device, large: set[nn.Module], stack: ExitStack) -> None:
        for module in self.model.modules():
            if module in large:
                stack.enter_context(module.register_forward_pre_hook(self._fetch))
                stack.enter_context(module.register_forward_hook(self._put_back))
                module._apply(lambda t: t if isinstance(t, nn.Parameter) else t.to(host), False)
            else:
                module._apply(lambda tensor: tensor.to(host), recurse=False)

    def _fetch(self, layer: nn.Module, _: object) -> None:
        self._lent[layer] = [(each, each.data) for each in layer.parameters() if each.is_cpu]
        for parameter, values in self._lent[layer]:
            parameter.data = values.to(self.host)

    def _put_back(self, layer: nn.Module, *_: object) -> None:
        for parameter, values in self._lent.pop(layer, ()):
            parameter.data = values

    @contextmanager
    def watching(self, layers: Iterable[nn.Module], watcher: Watcher) -> Iterator[None]:
        def hook(layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
            args = _in_order(layer, args, kwargs)
            with torch.autocast(args[0].device.type, enabled=False):
                return watcher(layer, args, output)

        with ExitStack() as stack:
            for layer in layers:
                # First, so that it sees the layer's own output.
                handle = layer.register_forward_hook(hook, with_kwargs=True, prepend=True)
                stack.enter_context(handle)
            yield

    @contextmanager
    def before(self, layers: Iterable[nn.Module], hook: Callable[..., None]) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(hook))
            yield

    def each_batch(self, title: str, most: int | None = None) -> Iterable[Batch]:
        """With `most`, that many which are evenly spaced."""
        total = len(self.batches)
        count = min(total, most or total)
        some = [self.batches[index * total // count] for index in range(count)]
        return tqdm(some, title, unit="batch", delay=1, leave=False)


def _normal_alias(tensor: Tensor) -> Tensor:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return tensor
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return nn.Parameter(alias, False) if isinstance(tensor, nn.Parameter) else alias


def _in_order(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return inspect.signature(layer.forward).bind(*args, **kwargs).args if kwargs else args


@contextmanager
def refusing(failure: str) -> Iterator[None]:
    """On a bad input, a model raises errors of any kind."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(printable(f"{failure}: {type(error).__name__}: {error}")) from error
