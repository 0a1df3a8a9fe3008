"""Every use of torch's private interfaces. Dynamo and Inductor are imported only when needed."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

Op = torch._ops.OpOverload
without_torch_function = torch._C.DisableTorchFunctionSubclass
no_torch_function = torch._C._disabled_torch_function_impl
make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass


def in_forward_mode_autograd() -> bool:
    return forward_ad._current_level >= 0


def written_arguments(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def inductor_mode_options(mode: str) -> dict[str, Any]:
    from torch._inductor import list_mode_options

    modes = list_mode_options()
    if mode not in modes:
        raise ValueError(f"unknown mode {mode!r}; the modes are {', '.join(modes)}")
    return dict(modes[mode])


def inductor_option_names() -> list[str]:
    from torch._inductor import list_options

    return list_options()


def has_triton() -> bool:
    from torch.utils._triton import has_triton

    return bool(has_triton())


def compile_with_inductor(
    module: torch.fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any], cache_tag: str
) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    config: Any = torch.compiler.config
    with config.patch(cache_key_tag=config.cache_key_tag + cache_tag):
        compiled: Any = compile_fx(module, inputs, config_patches=options)
    return compiled  # type: ignore[no-any-return]


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


def without_recompile_limit() -> AbstractContextManager[Any]:
    from torch._dynamo import config

    limit = config.accumulated_recompile_limit
    return config.patch(recompile_limit=limit)  # type: ignore[no-any-return]
