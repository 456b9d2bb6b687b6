"""Sparse attention as a PyTorch user can assemble it: pooled Q·K, top-k tiles, FlashAttention-4.
At density 1 it is that library's dense attention.

Tensors are [batch, tokens, heads, head_dim]. The two passes are custom operations, because a graph
break inside Wan's block gives an invalid gradient under torch.compile.
"""

from typing import Any, ClassVar

import torch
from flash_attn.cute.interface import (
    BlockSparseTensorsTorch,
    _flash_attn_bwd,
    _flash_attn_fwd,
)
from torch import Tensor

TILE = 128
Results = tuple[Tensor, Tensor, Tensor]


class Saved:
    """The results of blocks that will be recomputed, so that attention runs once, as it does in dsv."""

    wanted = 0
    recomputing = False
    results: ClassVar[list[Results]] = []


def tiles_of(tokens: int) -> int:
    return -(-tokens // TILE)


def pooled(x: Tensor) -> Tensor:
    whole = x.shape[1] // TILE * TILE
    means = x[:, :whole].unflatten(1, (-1, TILE)).mean(2)
    if whole < x.shape[1]:
        means = torch.cat([means, x[:, whole:].mean(1, keepdim=True)], 1)
    return means.transpose(1, 2)


def choose(q: Tensor, k: Tensor, density: float) -> Tensor:
    scores = pooled(q) @ pooled(k).mT
    best = scores.topk(max(1, round(density * scores.shape[-1])), sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True).contiguous()


def lists(chosen: Tensor) -> Any:
    """Every tile is listed as a whole one, which is the kernels' fastest case. No tiles mean dense attention."""
    if not chosen.numel():
        return None
    counts = chosen.sum(-1, dtype=torch.int32)
    order = chosen.contiguous().byte().argsort(dim=-1, descending=True, stable=True).int()
    return BlockSparseTensorsTorch(torch.zeros_like(counts), torch.zeros_like(order), counts, order, block_size=(TILE, TILE))


@torch.library.custom_op("peer::forward", mutates_args=())
def forward(q: Tensor, k: Tensor, v: Tensor, density: float) -> tuple[Tensor, Tensor, Tensor]:
    if Saved.recomputing and Saved.results:
        return Saved.results.pop()
    chosen = choose(q, k, density) if density < 1 else q.new_empty(q.shape[0], q.shape[2], 0, 0, dtype=torch.bool)
    output, log_sum_exp = _flash_attn_fwd(q, k, v, block_sparse_tensors=lists(chosen), return_lse=True)[:2]
    if not Saved.recomputing and len(Saved.results) < Saved.wanted:
        Saved.results.append((output.detach(), log_sum_exp.detach(), chosen.detach()))
    return output, log_sum_exp, chosen


@torch.library.custom_op("peer::backward", mutates_args=())
def backward(q: Tensor, k: Tensor, v: Tensor, output: Tensor, log_sum_exp: Tensor, chosen: Tensor, d_output: Tensor) -> list[Tensor]:
    gradients = _flash_attn_bwd(q, k, v, output, d_output.contiguous(), log_sum_exp, block_sparse_tensors=lists(chosen.mT))
    return [x.contiguous() for x in gradients[:3]]


@forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, density: float) -> Results:
    batch, tokens, heads, _ = q.shape
    tiles = tiles_of(tokens) if density < 1 else 0
    chosen = q.new_empty(batch, heads, tiles, tiles, dtype=torch.bool)
    return q.new_empty(q.shape), q.new_empty(batch, heads, tokens, dtype=torch.float32), chosen


backward.register_fake(lambda q, *_: [q.new_empty(q.shape) for _ in range(3)])
forward.register_autograd(
    lambda ctx, d_output, *_: (*backward(*ctx.saved_tensors, d_output), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:3], *output),
)


def sparse_attention(q: Tensor, k: Tensor, v: Tensor, density: float) -> Tensor:
    return forward(q.bfloat16(), k.bfloat16(), v.bfloat16(), density)[0]


def use_in_wan(density: float) -> None:
    """Makes diffusers' Wan attend to the video in this way. Attention to the caption stays PyTorch's."""
    from diffusers.models.transformers import transformer_wan

    def attend(q: Tensor, k: Tensor, v: Tensor, **_: object) -> Tensor:
        if q.shape == k.shape:
            return sparse_attention(q, k, v, density)
        return torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)

    transformer_wan.dispatch_attention_fn = attend
