"""Makes diffusers' Wan transformer attend as the dsv run that was exported to this folder does.

    sys.path.insert(0, "FOLDER"); import dsv_attention
    dsv_attention.install(pipeline.transformer)

It needs PyTorch 2.9 or later, for FlexAttention. On a GPU the first call at each size compiles.
"""

import functools
import itertools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

# Keys that the tail takes as one, keys that are pooled for scoring, and query rows for a group.
TAIL_RUN, KEY_RUN, PROXIES = 64, 16, 8
# FlexAttention's block of queries and of keys.
BLOCK = 128
# Pooled scores that are formed at once.
MOST_SCORES = 1 << 26
Point = tuple[int, ...]


def cells(sides: Point) -> list[Point]:
    return list(itertools.product(*map(range, sides)))


def bisect(points: list[Point], group: int) -> list[Point]:
    """A Z curve fitted to the points, whose cuts fall on multiples of `group` or of a power of two."""
    if len(points) < 2:
        return points
    extents = [max(along) - min(along) for along in zip(*points, strict=True)]
    axis = max((2, 1, 0), key=extents.__getitem__)
    points = sorted(points, key=lambda point: (point[axis], point))
    unit = min(group, 1 << (len(points) - 1).bit_length() - 1)
    cut = math.ceil(math.ceil(len(points) / unit) / 2) * unit
    return bisect(points[:cut], group) + bisect(points[cut:], group)


@functools.cache
def token_order(grid: Point, group: int) -> Tensor:
    """The frame, row and column of each token: whole voxels of `group` first, and then the rest."""
    bits = group.bit_length() - 1
    boxes = [tuple(1 << power for power in powers) for powers in cells((bits + 1,) * 3) if sum(powers) == bits]
    boxes = [box for box in boxes if all(side <= whole for side, whole in zip(box, grid, strict=True))]
    if not boxes:
        return torch.tensor(bisect(cells(grid), group))

    def counts(box: Point) -> Point:
        return tuple(whole // side for side, whole in zip(box, grid, strict=True))

    compact = [box for box in boxes if sum(box) <= min(map(sum, boxes)) + 2]
    voxel = min(compact, key=lambda box: (-math.prod(counts(box)), sum(box)))
    corners = [tuple(at * side for at, side in zip(cell, voxel, strict=True)) for cell in cells(counts(voxel))]
    whole = torch.tensor(bisect(corners, group))[:, None] + torch.tensor(bisect(cells(voxel), group))
    rest = [cell for cell in cells(grid) if any(cell[axis] >= counts(voxel)[axis] * voxel[axis] for axis in range(3))]
    return torch.cat([whole.flatten(0, 1), torch.tensor(bisect(rest, group), dtype=torch.long).view(-1, 3)])


def in_runs(x: Tensor, run: int, axis: int) -> Tensor:
    """Pads `axis`, which is negative, with zeros and splits it into runs."""
    if x.shape[axis] % run:
        x = torch.nn.functional.pad(x, (0, 0) * (-axis - 1) + (0, -x.shape[axis] % run))
    return x.unflatten(axis, (-1, run))


def lengths(count: int, run: int, device: torch.device) -> Tensor:
    return (count - torch.arange(0, count, run, device=device)).clamp(max=run)


def means(x: Tensor, run: int) -> Tensor:
    """Over each run of tokens in [..., tokens, columns]; the last run may be short."""
    sums = in_runs(x, run, -2).sum(-2, dtype=torch.promote_types(x.dtype, torch.float32))
    return sums / lengths(x.shape[-2], run, x.device)[:, None]


@functools.cache
def nearness(grid: Point, voxel: int, group: int, tile: int, device: torch.device) -> Tensor:
    """[groups, tiles]: 0 for a group's nearest tile, 1 for the next, and so on."""
    positions = token_order(grid, voxel).double()
    distances = (means(positions, group)[:, None] - means(positions, tile)).square().sum(-1)
    return distances.argsort(stable=True).argsort().to(device)


@functools.cache
def permutations(grid: Point, voxel: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """From diffusers' order of tokens to the run's, and back."""
    order = (token_order(grid, voxel) * torch.tensor([grid[1] * grid[2], grid[2], 1])).sum(-1).to(device)
    return order, order.argsort()


@functools.cache
def unit_counts(budgets: tuple[float, ...], units: int, device: torch.device) -> Tensor:
    return torch.tensor([max(int(budget * units + 0.5), budget > 0) for budget in budgets], device=device)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which is compiled when its first argument is on a GPU."""
    fast = torch.compile(function, dynamic=False)
    return lambda x, *others, **named: (fast if x.is_cuda else function)(x, *others, **named)


flex = compiled(flex_attention)


@compiled
def rotated(x: Tensor, cosines: Tensor, sines: Tensor, order: Tensor) -> Tensor:
    """[batch, tokens, heads, head_dim], with RoPE and in the run's order."""
    even, odd, cosines, sines = x[..., ::2], x[..., 1::2], cosines[..., ::2], sines[..., 1::2]
    return torch.stack([even * cosines - odd * sines, even * sines + odd * cosines], -1).flatten(-2).type_as(x)[:, order]


@compiled
def shares(logits: Tensor, weights: Tensor, proxies: int, runs: int) -> Tensor:
    """The softmax of each row, summed over a group's `proxies` rows and a unit's `runs` columns."""
    return in_runs(in_runs((logits + weights).softmax(-1), runs, -1).sum(-1), proxies, -2).sum(-2)


@compiled
def merged(first: Tensor, second: Tensor, first_lse: Tensor, second_lse: Tensor) -> Tensor:
    """Attention over two sets of keys, from each one's output and log-sum-exp."""
    return first.float().lerp(second.float(), (second_lse - first_lse).sigmoid()[..., None]).type_as(first)


class SparseProcessor:
    """The self-attention of one block. `install` tells it the latent's grid of tokens."""

    def __init__(self, run: dict[str, Any], budgets: list[float], predictor: Tensor | None) -> None:
        self.run, self.budgets, self.predictor = run, budgets, predictor
        self.grid: Point = ()

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        """[batch, heads, groups, units]: the share of each group's pooled attention on each unit."""
        group, unit, tokens = self.run["group"], self.run["unit"], q.shape[-2]
        key_run, proxies = min(unit, KEY_RUN), 1 if self.run["middle_query"] else PROXIES
        middles = torch.arange(0, tokens, group, device=q.device) + lengths(tokens, group, q.device) // 2
        queries = q[:, :, middles].float() if proxies == 1 else means(q, group // proxies)
        keys = means(k, key_run)
        if self.predictor is not None:
            self.predictor = self.predictor.to(q.device)
            queries, keys = queries @ self.predictor[0], keys @ self.predictor[1]
        queries, weights = queries / math.sqrt(keys.shape[-1]), lengths(tokens, key_run, q.device).log()
        heads = max(1, MOST_SCORES // (queries.shape[-2] * keys.shape[-2]))
        parts = zip(queries.split(heads, 1), keys.split(heads, 1), strict=True)
        return torch.cat([shares(rows @ columns.mT, weights, proxies, unit // key_run) for rows, columns in parts], 1)

    def select(self, q: Tensor, k: Tensor) -> Tensor:
        """[batch, heads, groups, units]: whether a group takes a unit."""
        voxel, group, unit, near = (self.run[name] for name in ("voxel", "group", "unit", "near"))
        units = math.ceil(k.shape[-2] / unit)
        counts = unit_counts(tuple(self.budgets), units, q.device)
        if self.run["selector"] == "window":
            places = nearness(self.grid, voxel, group, unit, q.device).expand(*q.shape[:2], -1, -1)
        else:
            tile = max(unit, TAIL_RUN)
            ranks = nearness(self.grid, voxel, group, tile, q.device).repeat_interleave(tile // unit, -1)[:, :units]
            scores = torch.where(ranks < near, 2 * PROXIES + near - ranks, self.scores(q, k))
            places = scores.argsort(descending=True, stable=True).argsort()
        return places < counts[:, None, None]

    def mask(self, chosen: Tensor, tokens: int) -> BlockMask:
        """For queries and keys that are padded to whole blocks. A block that is taken whole skips `visible`."""
        group, unit = self.run["group"], self.run["unit"]
        blocks = in_runs(in_runs(chosen, BLOCK // unit, -1), BLOCK // group, -3)
        padded = blocks.flatten(-2).flatten(-3, -2)

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return padded[batch, head, query // group, key // unit] & (key < tokens)

        def listed(x: Tensor) -> list[Tensor]:
            return [x.sum(-1).int(), x.contiguous().byte().argsort(descending=True, stable=True).int()]

        full = blocks.all(-1).all(-2) & (lengths(tokens, BLOCK, chosen.device) == BLOCK)
        partial = blocks.any(-1).any(-2) & ~full
        # Only a backward pass reads the lists of queries.
        by_key = [*listed(partial.mT), *listed(full.mT)] if torch.is_grad_enabled() else [None] * 4
        return BlockMask((full.shape[-1] * BLOCK,) * 2, *listed(partial), *listed(full), *by_key, (BLOCK, BLOCK), visible)

    def tail(self, q: Tensor, k: Tensor, v: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp of padded queries over the means of runs of keys.

        A mean's weight is the number of its keys that a group has left out. Each block of queries
        poses as a head, so that with groups of a block the weights do not depend on the query.
        """
        group, unit, sizes = self.run["group"], self.run["unit"], lengths(k.shape[-2], TAIL_RUN, q.device)
        if unit == 1:
            left = sizes - in_runs(chosen, TAIL_RUN, -1).sum(-1)
        else:
            left = sizes * ~chosen.repeat_interleave(unit // TAIL_RUN, -1)[..., : len(sizes)]
        biases = in_runs(in_runs(left, BLOCK, -1).flatten(-2), BLOCK // group, -2).flatten(0, 1).flatten(1, 2).log()

        def weigh(score: Tensor, head: Tensor, block: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return score + biases[head, block if group == BLOCK else (block * BLOCK + query) // group, key]

        k, v = (in_runs(means(x, TAIL_RUN).type_as(x), BLOCK, -2).flatten(0, 1).flatten(1, 2)[:, None] for x in (k, v))
        output, aux = flex(in_runs(q.flatten(0, 1), BLOCK, -2), k, v, weigh, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return output.reshape(q.shape), aux.lse.reshape(q.shape[:-1])

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """On [batch, heads, tokens, head_dim], in the run's order."""
        tokens, chosen = q.shape[-2], self.select(q.detach(), k.detach())
        whole = [in_runs(x, BLOCK, -2).flatten(-3, -2).contiguous() for x in (q, k, v)]
        output, aux = flex(*whole, block_mask=self.mask(chosen, tokens), return_aux=AuxRequest(lse=True))
        if self.run["tail"]:
            rest, rest_lse = self.tail(whole[0], k, v, chosen)
            output = merged(output, rest, aux.lse, rest_lse)
        return output[:, :, :tokens]

    def __call__(self, attn: Any, hidden_states: Tensor, _text: None, _mask: None, rotary_emb: tuple[Tensor, Tensor]) -> Tensor:
        q, k = attn.norm_q(attn.to_q(hidden_states)), attn.norm_k(attn.to_k(hidden_states))
        q, k, v = (x.unflatten(-1, (attn.heads, -1)) for x in (q, k, attn.to_v(hidden_states)))
        order, back = permutations(self.grid, self.run["voxel"], q.device)
        q, k = (rotated(x, *rotary_emb, order).type_as(v) for x in (q, k))
        output = self.attend(*(x.transpose(1, 2) for x in (q, k, v[:, order])))
        return attn.to_out[0](output.transpose(1, 2)[:, back].flatten(2))


def install(transformer: Any, folder: str | Path | None = None) -> None:
    """Replaces the self-attention of each block that is sparse in the export `folder`, by default this one."""
    folder = Path(folder or Path(__file__).parent)
    run = json.loads((folder / "dsv_attention.json").read_text())
    predictors = load_file(folder / "dsv_predictors.safetensors") if run["selector"] == "learned" else {}
    processors = []
    for index, (block, budgets) in enumerate(zip(transformer.blocks, run["budgets"], strict=True)):
        if budgets is not None:
            processors.append(SparseProcessor(run, budgets, predictors.get(f"blocks.{index}.weights")))
            block.attn1.set_processor(processors[-1])

    def note_grid(_module: Any, _inputs: Any, patches: Tensor) -> None:
        for processor in processors:
            processor.grid = tuple(patches.shape[2:])

    transformer.patch_embedding.register_forward_hook(note_grid)
