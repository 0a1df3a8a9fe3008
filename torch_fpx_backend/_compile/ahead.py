"""Finds the kernels that compiled code would ask of a GPU that is not here.

The code runs on the CPU and takes the backend's usual way, up to the end of our passes.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule

from .. import _torch_private
from .._native import core
from .fusion.eight_bits import FEWEST_TOKENS
from .fusion.forecast import Forecast
from .fusion.rewrite import rewrite
from .graphs import all_nodes, decodes_weight, dequantized_inputs, is_experts_linear, is_fpx_linear
from .kernel_choice import assuming
from .likely_kernels import calls_of, decoding_kernels, rounding_kernels
from .options import Options

# M decides what is fused and which launches take 8 bits, and another call may have another.
_FORECASTS = (Forecast(1), Forecast(FEWEST_TOKENS), Forecast(FEWEST_TOKENS, True), Forecast(8192))


class _Finished(BaseException):
    """Stops Inductor, which would report an Exception as its own failure."""


class Survey:
    current: ClassVar["Survey | None"] = None

    def __init__(self, target: core.Target) -> None:
        self.target = target
        self.sources: dict[str, core.KernelSource] = {}  # by their text
        self.weights: set[int] = set()  # the ids of the parameters that graphs were given

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Meanwhile the backend gives its graphs to `take`. None outlives this."""
        torch.compiler.reset()
        Survey.current = self
        try:
            with assuming(self.target):
                yield
        finally:
            Survey.current = None
            torch.compiler.reset()

    def take(
        self, module: GraphModule, inputs: Sequence[Any], settings: Options
    ) -> Callable[..., Any]:
        tests = (is_fpx_linear, is_experts_linear, dequantized_inputs, decodes_weight)
        if any(test(node) for node in all_nodes(module) for test in tests):
            # Inductor itself runs, as its passes decide what ours see. A cache hit would skip them.
            options = {**settings.inductor, "fx_graph_cache": False, "fx_graph_remote_cache": False}
            if not _torch_private.inductor_option(options, "use_post_grad_passes"):
                raise ValueError("kernels cannot be found without Inductor's post-grad passes")
            patches = _torch_private.with_aten_pass(options, partial(self._read, settings), "ahead")
            with suppress(_Finished):
                _torch_private.compile_with_inductor(module, inputs, patches)
        return partial(self._run_without_weights, module)

    def _read(self, settings: Options, graph: Graph) -> None:
        for forecast in _FORECASTS:
            rewritten = copy.deepcopy(graph)
            rewrite(rewritten, settings, forecast)
            self._add_ops(rewritten)
        # The bodies of conditions and regions come first. Only the root's output is described.
        if "desc" in graph.output_node().meta:
            raise _Finished

    def _add_ops(self, graph: Graph) -> None:
        self.keep(rounding_kernels(graph, lambda _: self.target))
        for call, _, target in calls_of(graph, lambda _: self.target):
            self.add(call.problem)
            if call.autotune:
                self.keep(core.emit_likely(call.problem, target, None, True))
        self.keep(decoding_kernels(graph, lambda _: self.target))

    def add(self, problem: core.Problem) -> None:
        self.keep(core.emit_all(problem, self.target))

    def keep(self, sources: Iterable[core.KernelSource]) -> None:
        self.sources.update({source.text: source for source in sources})

    def _run_without_weights(self, module: GraphModule, *inputs: Any) -> Any:
        """What depends on a parameter comes out as zeros. Masks and positions stay right."""
        self.weights.update(id(each) for each in inputs if isinstance(each, nn.Parameter))
        mode = _torch_private.FakeTensorMode(allow_non_fake_inputs=True)
        with torch.no_grad():
            outputs = module(*_torch_private.tree_map_only(nn.Parameter, mode.from_tensor, inputs))
        return _torch_private.tree_map_only(_torch_private.FakeTensor, _zeros, outputs)


def _zeros(like: Tensor) -> Tensor:
    """The strides matter, as they decide what the next graph can fuse."""
    storage = torch.zeros(like.untyped_storage().nbytes() // like.itemsize, dtype=like.dtype)
    return storage.as_strided(like.shape, like.stride(), like.storage_offset())
