"""Quantized linears and embeddings under torch's ColwiseParallel and RowwiseParallel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from .. import _ops
from .._base.description import Description
from .._formats.packed_bytes import unguarded
from .._formats.split import cuts_between_tiles, repack_in_shards
from .._kinds.derived import derive
from .._kinds.embedding import PackedEmbedding
from .._kinds.linear import PackedLinear
from .._layer.holder import Holder
from .._linear import FpxLinear, is_linear_patched
from .._native import core, find_format
from .._weight import packed_embedding


class _Split(Holder):
    """Its parameters, input and output are DTensors, and each rank works on its own shard."""

    codes: DTensor
    scales: DTensor
    _split_dim: int  # of the [N, K] weight
    _shard_k: int
    _is_repacked: bool

    def _shard(self) -> tuple[Tensor, Tensor, str, int]:
        scales = self.scales.to_local()
        # A repacked last shard may be shorter than the others, and padded to their size.
        codes = self.codes.to_local()[: -(-scales.shape[0] // core.TILE_N)]
        return codes, scales, self.format, self._shard_k

    def _description(self, attribute: str) -> Description:
        shards = f" in {self.codes.device_mesh.size()} shards of {'NK'[self._split_dim]}"
        return super()._description(attribute)._replace(shards=shards if self._is_repacked else "")


class SplitFpxLinear(_Split, FpxLinear):
    codes: DTensor
    scales: DTensor

    def forward(self, input: Any) -> Tensor:
        if is_linear_patched():
            raise RuntimeError("a split quantized layer cannot run a patched nn.Linear.forward")
        mesh, bias = self.codes.device_mesh, self.bias
        if self._split_dim == 1:
            part = _ops.linear(input.to_local(), *self._shard(), None)
            out = DTensor.from_local(part, mesh, [Partial()], run_check=False)
            return out if bias is None else out + bias.to(out.dtype)
        x = input.to_local(grad_placements=[Partial()])
        part = _ops.linear(
            x, *self._shard(), bias.to_local() if isinstance(bias, DTensor) else None
        )
        return _from_shard(part, mesh, x.dim() - 1, [*x.shape[:-1], self.out_features])

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        part = _ops.dequantize(*self._shard(), dtype or self._logical_dtype())
        shape = [self.out_features, self.in_features]
        return _from_shard(part, self.codes.device_mesh, self._split_dim, shape)


class SplitEmbedding(_Split, PackedEmbedding):
    def forward(self, input: Any) -> Tensor:
        mesh, indices = self.codes.device_mesh, input.to_local()
        size_n, size_k = self._forms["weight"].shape
        if self._split_dim == 1:
            part = packed_embedding(indices, *self._shard(), self._dtype)
            return _from_shard(part, mesh, indices.dim(), [*indices.shape, size_k])
        own = indices - mesh.get_local_rank() * -(-size_n // mesh.size())
        is_own = (own >= 0) & (own < len(self.scales.to_local()))
        # An index that no rank has stays out of range, and is refused.
        is_elsewhere = ~is_own & (indices >= 0) & (indices < size_n)
        part = packed_embedding(own.masked_fill(is_elsewhere, 0), *self._shard(), self._dtype)
        part = part.masked_fill(is_elsewhere[..., None], 0)
        return DTensor.from_local(part, mesh, [Partial()], run_check=False)


def _from_shard(part: Tensor, mesh: DeviceMesh, dim: int, shape: list[int]) -> DTensor:
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return DTensor.from_local(
        part, mesh, [Shard(dim)], run_check=False, shape=torch.Size(shape), stride=tuple(strides)
    )


def by_columns(partition: Callable[..., None], *args: Any) -> None:
    """torch names the styles after the transposed weight: this one gives each rank some of N."""
    _partition(0, partition, *args)


def by_rows(partition: Callable[..., None], *args: Any) -> None:
    _partition(1, partition, *args)


def embedding_by_columns(partition: Callable[..., None], *args: Any) -> None:
    """For an embedding, the styles are named after the weight itself."""
    _partition(1, partition, *args)


def embedding_by_rows(partition: Callable[..., None], *args: Any) -> None:
    _partition(0, partition, *args)


def _partition(
    dim: int, partition: Callable[..., None], style: Any, name: str, layer: Any, mesh: DeviceMesh
) -> None:
    if isinstance(layer, PackedLinear):
        raise ValueError(
            f"a quantized {type(layer).__name__} has its own forward, so cannot be split"
        )
    if not isinstance(layer, FpxLinear | PackedEmbedding):
        return partition(style, name, layer, mesh)
    if find_format(layer.format).is_permuted:
        raise ValueError(f"a {layer.format} layer cannot be split, as its columns are permuted")
    shape = layer._forms["weight"].shape
    ranks, total = mesh.size(), shape[dim]
    size = -(-total // ranks)
    if dim == 1 and ranks > 1:
        _check_size_k(layer.format, total, ranks)
    is_repacked = ranks > 1 and not cuts_between_tiles(dim, size)
    codes = layer._codes().detach()
    if is_repacked:
        codes = repack_in_shards(codes, layer.format, dim, size, ranks)

    by_output = Replicate() if dim == 1 else Shard(0)
    for key, tensor, placement in (
        ("codes", codes, Shard(dim)),
        ("scales", layer._packed("weight").scales, by_output),
        ("bias", layer._parameters.get("bias"), by_output),
    ):
        if tensor is not None:
            shared = distribute_tensor(
                unguarded(tensor), mesh, [placement], src_data_rank=style.src_data_rank
            )
            layer.register_parameter(key, nn.Parameter(shared, tensor.requires_grad))
    kind: Any = SplitFpxLinear
    if isinstance(layer, PackedEmbedding):
        kind = derive(SplitEmbedding, layer._dense, layer._attributes)
    layer.__class__ = kind
    assert isinstance(layer, _Split)
    layer._split_dim, layer._is_repacked = dim, is_repacked
    layer._shard_k = size if dim == 1 else shape[1]
    return None


def _check_size_k(format: str, size_k: int, ranks: int) -> None:
    found = find_format(format)
    group = core.TILE_K if found.field_bits else found.group_size
    if size_k % (ranks * (group or 1)):
        whole = f"equal numbers of {format}'s groups of {group}" if group else "equal parts"
        raise ValueError(f"K={size_k} does not split into {whole} for {ranks} ranks")
