"""Times diffusers' Wan transformer, compiled and on cuDNN's attention: what a user would run instead.

The one argument is a JSON list of requests: sizes, frames of 1,024 tokens, and whether to train.
Each gets one line on standard output, its seconds.
"""

import json
import sys
import time
from collections.abc import Callable

import diffusers
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

DEVICE = "cuda"
# After a first call that compiles, the fastest of the calls that fill this time counts.
MEASURE_SECONDS = 5.0


def fastest(call: Callable[[], None]) -> float:
    times: list[float] = []
    while sum(times[1:]) < MEASURE_SECONDS:
        start = time.perf_counter()
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def seconds(layers: int, heads: int, ffn_dim: int, frames: int, train: bool) -> float:
    with torch.device(DEVICE):
        model = diffusers.WanTransformer3DModel(num_layers=layers, num_attention_heads=heads, ffn_dim=ffn_dim)
        latent, text = torch.randn(1, 16, frames, 64, 64), torch.randn(1, 512, 4096)
        timestep = torch.tensor([500.0])
    for block in model.blocks:
        block.compile(dynamic=False)

    def velocity() -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16):
            return model(latent, timestep, text).sample.float()

    def forward() -> None:
        with torch.no_grad():
            velocity()

    if not train:
        return fastest(forward)
    model.enable_gradient_checkpointing()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> None:
        (velocity() - latent).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return fastest(step)


def main() -> None:
    # Past its default of 8 shapes, torch.compile would fall back to a slow path.
    torch._dynamo.config.recompile_limit = 256
    versions = (torch.__version__, torch.backends.cudnn.version(), diffusers.__version__)
    print("PyTorch {}, cuDNN {}, diffusers {}".format(*versions), flush=True)
    for request in json.loads(sys.argv[1]):
        print(seconds(**request), flush=True)


if __name__ == "__main__":
    main()
