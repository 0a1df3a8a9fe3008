"""Every use of torch's private interfaces. Dynamo and Inductor are imported only when needed."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensor", "tree_leaves", "tree_map_only"]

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


def has_kernel(op_name: str, key: str) -> bool:
    """Whether the op is defined, with a kernel for this very dispatch key."""
    exists = torch._C._dispatch_has_kernel(op_name)
    return bool(exists and torch._C._dispatch_has_kernel_for_dispatch_key(op_name, key))


def schema_name(target: object) -> str | None:
    """Such as "aten::mm", for an op or one of its overloads."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return str(target._qualified_op_name)
    return target._schema.name if isinstance(target, Op) else None


def may_write(op: Any, keywords: Collection[str]) -> bool:
    """Whether the op, or any of its overloads, writes to an argument of such a call."""
    overloads = [op] if isinstance(op, Op) else [getattr(op, name) for name in op.overloads()]
    return any(
        argument.is_write and (not argument.kwarg_only or argument.name in keywords)
        for overload in overloads
        for argument in overload._schema.arguments
    )


def can_fix_sizes(tensor: torch.Tensor, graph: torch.fx.Graph) -> bool:
    """Whether no size depends on data, or on a size that the user has marked as dynamic."""
    from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

    if not (symbols := {*free_symbols(tensor.shape)}):
        return True
    for node in graph.find_nodes(op="placeholder"):
        argument = node.meta.get("grapharg")
        for index in getattr(argument and argument.example, "_dynamo_dynamic_indices", ()):
            if symbols & {*free_symbols(node.meta["example_value"].shape[index])}:
                return False
    return not free_unbacked_symbols(tensor.shape)


def without_symbols(value: Any) -> Any:
    """A meta tensor with a fake tensor's present layout, which can be read with no guard."""
    if not isinstance(value, torch.Tensor):
        return value
    layout = ([*value.shape], value.stride(), value.storage_offset())
    sizes, strides, offset = tree_map_only(torch.SymInt, lambda size: size.node.hint or 0, layout)
    extent = offset + 1 + sum(size * stride for size, stride in zip(sizes, strides, strict=True))
    return torch.empty(extent, dtype=value.dtype, device="meta").as_strided(sizes, strides, offset)


def tiled_int4_product(
    x: torch.Tensor, data: torch.Tensor, group: int, scales_and_offsets: torch.Tensor
) -> torch.Tensor:
    op = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
    return op(x, data, group, scales_and_offsets)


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
