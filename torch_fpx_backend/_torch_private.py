"""Every use of torch's private interfaces. Dynamo and Inductor are imported only when needed."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

Op = torch._ops.OpOverload
HigherOrderOp = torch._ops.HigherOrderOperator
without_torch_function = torch._C.DisableTorchFunctionSubclass
no_torch_function = torch._C._disabled_torch_function_impl
in_function_transform = torch._C._are_functorch_transforms_active
make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass


def in_forward_mode_autograd() -> bool:
    return forward_ad._current_level >= 0


def is_composite(op: Op) -> bool:
    """Whether torch defines the op in terms of others."""
    return op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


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


def inductor_option_types() -> dict[str, Any]:
    from torch._inductor import config, list_options

    return {name: config.get_type(name) for name in list_options()}  # type: ignore[attr-defined]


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


def compile_aside(model: Callable[..., Any], backend: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile with no recompile limit and, where torch allows, no claim on the user's."""
    from torch._dynamo import config

    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    options: dict[str, Any] = {"isolate_recompiles": True} if can_isolate else {}
    compiled = torch.compile(getattr(model, "_orig_mod", model), backend=backend, **options)

    def run(*args: Any, **kwargs: Any) -> Any:
        with config.patch(recompile_limit=config.accumulated_recompile_limit):
            return compiled(*args, **kwargs)

    return run
