"""Every use of torch's private interfaces. Dynamo and Inductor are imported only when needed."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensor", "FakeTensorMode", "tree_leaves", "tree_map_only"]

Op = torch._ops.OpOverload
HigherOrderOp = torch._ops.HigherOrderOperator
without_torch_function = torch._C.DisableTorchFunctionSubclass
no_torch_function = torch._C._disabled_torch_function_impl
in_function_transform = torch._C._are_functorch_transforms_active
in_any_autocast = torch._C._is_any_autocast_enabled
assert_on_device = torch._assert_async
outside_fake_mode = unset_fake_temporarily
unchecked_index_put = torch.ops.aten._unsafe_index_put.default
multiply_each = torch.ops.aten._foreach_mul.Scalar
make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
# torch.compiler.disable would import Dynamo at once.
never_traced: Any = torch._disable_dynamo  # type: ignore[attr-defined]
TRACING_MODULES = (
    "torch.fx.experimental.proxy_tensor",
    "torch._functorch._aot_autograd.runtime_wrappers",
)
stock_linear = torch._C._nn.linear  # F.linear, even after a host has replaced that


def outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """As never_traced, but a call does not import Dynamo either."""
    untraced = never_traced(function)

    def call(*args: Any) -> Any:
        may_trace = torch.compiler.is_dynamo_compiling() or "torch._dynamo" in sys.modules
        return untraced(*args) if may_trace else function(*args)

    return call


def constant_when_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """As torch.compiler.assume_constant_result, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def forbid_data_ptr(tensor: torch.Tensor, message: str) -> None:
    """It holds for any other tensor that takes this one's memory."""
    with without_torch_function():
        torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, message)


def in_forward_mode_autograd() -> bool:
    return forward_ad._current_level >= 0


def enters_forward_mode(graph: torch.fx.Graph) -> bool:
    return any(node.target is torch._C._enter_dual_level for node in graph.nodes)


def is_composite(op: Op) -> bool:
    """Whether torch defines the op in terms of others."""
    return op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


def overloads_of(op: Any) -> list[Op]:
    return [op] if isinstance(op, Op) else [getattr(op, name) for name in op.overloads()]


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for overload in overloads_of(op)
        for index, argument in enumerate(overload._schema.arguments)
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
    return any(
        argument.is_write and (not argument.kwarg_only or argument.name in keywords)
        for overload in overloads_of(op)
        for argument in overload._schema.arguments
    )


def can_fix_sizes(tensor: torch.Tensor, graph: torch.fx.Graph) -> bool:
    """Whether no size depends on data, is marked as dynamic, or would use up the recompiles."""
    from torch._dynamo import config
    from torch._guards import CompileContext
    from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

    if not (symbols := {*free_symbols(tensor.shape)}):
        return True
    recompiles = getattr(CompileContext.current_compile_id(), "frame_compile_id", None) or 0
    if recompiles >= config.recompile_limit // 2:
        return False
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
    layout = (*value.shape, *value.stride())
    has_hints = all(size.node.hint is not None for size in layout if isinstance(size, torch.SymInt))

    def number(size: Any) -> int:
        if isinstance(size, int):
            return size
        if has_hints:
            return size.node.hint or 0
        # A size that depends on data has no value yet. With 0 or 1, any strides would look dense.
        expression = size.node.expr
        return max(int(expression.subs(dict.fromkeys(expression.free_symbols, 64))), 0)

    sizes, strides = (tuple(map(number, each)) for each in (value.shape, value.stride()))
    return _meta_tensor(sizes, strides, number(value.storage_offset()), value.dtype)


@functools.lru_cache(1024)
def _meta_tensor(
    sizes: tuple[int, ...], strides: tuple[int, ...], offset: int, dtype: torch.dtype
) -> torch.Tensor:
    extent = offset + 1 + sum(size * stride for size, stride in zip(sizes, strides, strict=True))
    with outside_fake_mode():
        return torch.empty(extent, dtype=dtype, device="meta").as_strided(sizes, strides, offset)


def is_known(condition: Any) -> bool:
    """Whether a condition on sizes always holds. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def fix_float_if_equal(symbol: torch.SymFloat, constant: float) -> None:
    """Guards on a float input if it now has this value, which makes a constant of it."""
    if symbol.node.hint == constant:
        float(symbol)


def guard_each_class_once() -> None:
    """Drops the guards of the graph being compiled that only repeat another.

    torch 2.11 checks a module's class again for each instance, which takes 40% of a call's time
    under PEFT's adapters. Where the instances' types are guarded too, one such check says it all.
    """
    from torch._dynamo import symbolic_convert
    from torch._dynamo.guards import GuardBuilder, _get_closure_vars
    from torch._dynamo.source import AttrSource, TypeSource
    from torch._guards import ChainedSource

    if (frame := getattr(symbolic_convert.tls, "current_tx", None)) is None:
        return
    guards = frame.output.guards
    typed = {each.name for each in guards if each.create_fn is GuardBuilder.TYPE_MATCH}
    scope = {**_get_closure_vars(), "L": frame.output.local_scope, "G": frame.output.global_scope}
    class_at = functools.cache(lambda name: eval(name, scope))
    seen = set()
    for guard in [each for each in guards if each.source.is_unspecialized_nn_module()]:
        source = guard.originating_source
        while isinstance(source, ChainedSource) and not isinstance(source, TypeSource):
            source = source.base
        if isinstance(source, TypeSource) and source.base.name in typed:
            path = guard.name.replace(source.name, "")
            fact = (class_at(source.name), path, guard.source, repr(guard.create_fn))
            if fact in seen:
                guards.inner.remove(guard)
                # Were only its dicts guarded, torch would skip a module whose dicts are unchanged.
                guards.add(AttrSource(source.base, "__class__").make_guard(GuardBuilder.TYPE_MATCH))
            seen.add(fact)


def fake_mode_of(graph: torch.fx.Graph) -> AbstractContextManager[Any]:
    """The mode in which the values of an ATen graph's nodes are computed."""
    values = (node.meta.get("val") for node in graph.nodes)
    return next(value.fake_mode for value in values if isinstance(value, FakeTensor))


def fake_as_plain_tensor(subclass: type) -> None:
    """Freezing and AOTInductor give real parameters to fake mode, which refuses subclasses."""
    from torch._subclasses import fake_tensor

    is_foreign = fake_tensor._check_for_subclass_arg
    fake_tensor._check_for_subclass_arg = lambda x: type(x) is not subclass and is_foreign(x)


def trace_as_plain_tensor(subclass: type, module: Any) -> None:
    """Tracing, and torch 2.11's first run of a graph, leave other types to their own dispatch."""
    if hasattr(module, "HANDLED_TYPES"):
        module.HANDLED_TYPES += (subclass,)


def dispatch_foreach_ops(subclass: type, variables: Any) -> None:
    """Dynamo would put them in the graph without asking the type's __torch_function__."""
    kind = variables.TorchInGraphFunctionVariable
    is_enabled = kind.torch_function_override_enabled

    def also_for_foreach(function: Any, tx: Any, args: Any, kwargs: Any) -> bool:
        from torch._dynamo.variables.torch_function import (
            _get_all_args,
            can_dispatch_torch_function,
        )

        is_ours = "_foreach_" in getattr(function.get_function(), "__name__", "") and any(
            getattr(each, "class_type", None) is subclass for each in _get_all_args(args, kwargs)
        )
        if is_ours:
            return can_dispatch_torch_function(tx, args, kwargs)
        return bool(is_enabled(function, tx, args, kwargs))

    kind.torch_function_override_enabled = also_for_foreach


def require_strides(node: torch.fx.Node, examples: Any) -> None:
    """Has Inductor give a new op's arguments the strides of these."""
    node.meta["eager_input_vals"] = (examples, {})


def tiled_int4_product(
    x: torch.Tensor, codes: torch.Tensor, group_size: int, scales_and_offsets: torch.Tensor
) -> torch.Tensor:
    op = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
    return op(x, codes, group_size, scales_and_offsets)


def inductor_mode_options(mode: str) -> dict[str, Any]:
    from torch._inductor import list_mode_options

    modes = list_mode_options()
    if mode not in modes:
        raise ValueError(f"unknown mode {mode!r}; the modes are {', '.join(modes)}")
    return dict(modes[mode])


def inductor_option_types() -> dict[str, Any]:
    from torch._inductor import config, list_options

    return {name: config.get_type(name) for name in list_options()}  # type: ignore[attr-defined]


def inductor_option(options: dict[str, Any], name: str) -> Any:
    """The value that a compile with these options will have."""
    from torch._inductor import config

    return options.get(name, getattr(config, name))


def with_aten_pass(
    options: dict[str, Any], rewrite: Callable[[torch.fx.Graph], object], identity: str
) -> dict[str, Any]:
    """Inductor's options, with a pass that follows the user's own pass, if there is one."""
    from torch._inductor import custom_graph_pass

    name = "post_grad_custom_pre_pass"
    theirs = inductor_option(options, name)
    takes_a_list = hasattr(custom_graph_pass, "get_custom_graph_passes")
    chained = None if takes_a_list else theirs

    class AtenPass(custom_graph_pass.CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            if chained:
                chained(graph)
            rewrite(graph)

        def uuid(self) -> Any:
            if not chained:
                return identity
            # With no identity, Inductor does not cache the graph.
            their_identity = getattr(chained, "uuid", lambda: None)()
            return their_identity and (identity, their_identity)

    if takes_a_list and theirs:
        others = theirs if isinstance(theirs, list | tuple) else [theirs]
        return {**options, name: [*others, AtenPass()]}
    return {**options, name: AtenPass()}


def trace_as_inductor(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    options: dict[str, Any],
    visit: Callable[[torch.fx.GraphModule, bool], object],
) -> Callable[..., Any]:
    """Inductor up to its ATen graphs, which run as they are after `visit(graph, is_backward)`."""
    from torch._functorch import config as autograd_config
    from torch._functorch._aot_autograd.utils import make_boxed_func
    from torch._inductor.compile_fx import compile_fx

    def keep(graph: torch.fx.GraphModule, _: Any, is_backward: bool = False, **__: Any) -> Any:
        visit(graph, is_backward)
        return make_boxed_func(graph.forward)

    # The first would rewrite `module` in place, and the second times products on the GPU.
    patches = {**options, "use_pre_grad_passes": False, "shape_padding": False}
    config: Any = autograd_config
    with config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        traced: Any = compile_fx(module, inputs, inner_compile=keep, config_patches=patches)
    return traced  # type: ignore[no-any-return]


def has_triton() -> bool:
    from torch.utils._triton import has_triton

    return bool(has_triton())


def with_persistent_reductions(longest_row: int) -> AbstractContextManager[Any]:
    """Has Inductor read a row of up to this length once, and keep it for all its passes."""
    from torch._inductor.runtime.hints import ReductionHint
    from torch._inductor.virtualized import V

    choices: Any = copy.copy(V.choices)
    usual = choices.should_use_persistent_reduction

    def is_persistent(features: Any, *args: Any, **kwargs: Any) -> bool:
        is_row = features.get_reduction_hint() == ReductionHint.INNER
        is_short = V.graph.sizevars.statically_known_leq(features.reduction_numel, longest_row)
        return bool((is_row and is_short) or usual(features, *args, **kwargs))

    choices.should_use_persistent_reduction = is_persistent
    scope: AbstractContextManager[Any] = V.set_choices_handler(choices)
    return scope


def compile_with_inductor(
    module: torch.fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]
) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    compiled: Any = compile_fx(module, inputs, config_patches=options)
    return compiled  # type: ignore[no-any-return]


def add_to_compile_keys(codecache: Any, identity: Callable[[], str]) -> None:
    """Makes it part of each key of the FX graph cache and of the AOTAutograd cache.

    torch's own `cache_key_tag` holds for one thread only, and the user may set it.
    """
    collect = codecache.FxGraphHashDetails.__init__

    @functools.wraps(collect)
    def collect_ours_too(details: Any, *args: Any, **kwargs: Any) -> None:
        collect(details, *args, **kwargs)
        details.torch_fpx_backend = identity()

    codecache.FxGraphHashDetails.__init__ = collect_ours_too


def add_to_precompile_keys(package: Any, identity: Callable[[], str]) -> None:
    """The same for TORCH_CACHING_PRECOMPILE, whose key is only a function's name and line."""
    key_of = package.CompilePackage.source_id_from_fn
    package.CompilePackage.source_id_from_fn = staticmethod(lambda fn: key_of(fn) + identity())


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


def compile_arguments(model: object) -> dict[str, Any] | None:
    """What torch.compile was given, if it compiled this module or function with our backend."""
    function = getattr(model, "_compiled_call_impl", None) or model
    context = getattr(model, "dynamo_ctx", None)
    if context is None and inspect.isfunction(function):
        context = inspect.getclosurevars(function).nonlocals.get("self")
    wrapper: Any = getattr(context, "callback", None)
    while hasattr(wrapper, "_torchdynamo_orig_backend"):
        wrapper = wrapper._torchdynamo_orig_backend
    if getattr(wrapper, "compiler_name", None) != "fpx":
        return None
    given = {name: wrapper.kwargs.get(name) for name in ("mode", "options")}
    return {**given, "dynamic": wrapper.dynamic}


def compile_aside(
    model: Callable[..., Any], backend: Callable[..., Any], **options: Any
) -> Callable[..., Any]:
    """torch.compile with no recompile limit and, where torch allows, no claim on the user's."""
    from torch._dynamo import config

    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        options["isolate_recompiles"] = True
    original: Any = getattr(model, "_orig_mod", model)
    if getattr(original, "_compiled_call_impl", None):  # by Module.compile, with its own backend
        original = original._call_impl
    compiled = torch.compile(original, backend=backend, **options)

    def run(*args: Any, **kwargs: Any) -> Any:
        with config.patch(recompile_limit=config.accumulated_recompile_limit):
            return compiled(*args, **kwargs)

    return run
