"""Times the step of a LoRA with diffusers and peft: frozen weights in bf16, and dense attention.

As many blocks keep their graph as the card's free memory allows. It prints one line of JSON.
"""

import argparse
import importlib
import json
import time

import torch
from diffusers import WanTransformer3DModel
from peft import LoraConfig
from torch.nn.attention import SDPBackend, sdpa_kernel

TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"]
# The share of the card that dsv plans with.
USABLE = 0.9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipeline")
    for flag, kind in [("size", str), ("rank", int), ("steps", int), ("device", str)]:
        parser.add_argument(f"--{flag}", type=kind, required=True)
    parser.add_argument("--compile", action="store_true", help="the blocks, with torch.compile")
    parser.add_argument("--flash4", action="store_true", help="in place of cuDNN, keeping its outputs if they all fit")
    args = parser.parse_args()
    frames, height, width = map(int, args.size.split("x"))
    allowed = USABLE * torch.cuda.mem_get_info()[0] if args.device == "cuda" else 0

    model = WanTransformer3DModel.from_pretrained(args.pipeline, subfolder="transformer", dtype=torch.bfloat16, device_map=args.device)
    model.add_adapter(LoraConfig(r=args.rank, lora_alpha=args.rank, target_modules=TARGETS))
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in adapters:
        parameter.data = parameter.data.float()
    # Otherwise peft copies each layer's input into f32, which autocast would round again.
    for layer in model.modules():
        if hasattr(layer, "cast_input_dtype_enabled"):
            layer.cast_input_dtype_enabled = False
    optimizer = torch.optim.AdamW(adapters, 1e-4, fused=True)
    flash4 = importlib.import_module("flash4") if args.flash4 else None
    if flash4:
        flash4.use_in_wan(1.0)
    if args.compile:
        model.compile_repeated_blocks(dynamic=False)
    with torch.device(args.device):
        latent = torch.randn(1, model.config.in_channels, frames // 4 + 1, height // 8, width // 8)
        inputs = latent.bfloat16(), torch.tensor([500.0]), torch.randn(1, 512, model.config.text_dim).bfloat16()

    model.enable_gradient_checkpointing()
    recompute = model._gradient_checkpointing_func
    kept, saved, graph_bytes = 1, 0, 0

    def run_block(block: torch.nn.Module, *inputs: torch.Tensor) -> torch.Tensor:
        nonlocal graph_bytes
        if block not in list(model.blocks)[-kept:]:
            return recompute(block, *inputs)
        before = torch.cuda.memory_allocated()
        output = block(*inputs)
        graph_bytes = torch.cuda.memory_allocated() - before
        return output

    def step() -> float:
        start = time.perf_counter()
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
            if flash4:
                flash4.Saved.wanted, flash4.Saved.recomputing = saved, False
            with torch.autocast(args.device, torch.bfloat16):
                loss = (model(*inputs).sample.float() - latent).square().mean()
            if flash4:
                flash4.Saved.recomputing = True
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        return time.perf_counter() - start

    model._gradient_checkpointing_func = run_block
    step()
    if allowed:
        # The first step's peak lacks the optimiser's two moments.
        peak = torch.cuda.max_memory_allocated() + 8 * sum(parameter.numel() for parameter in adapters)
        layers, room = len(model.blocks), allowed - peak
        output_bytes = 2 * latent[0, 0].numel() // 4 * model.config.num_attention_heads * model.config.attention_head_dim
        saves = flash4 is not None and room >= layers * output_bytes
        kept = min(layers, 1 + max(0, int((room - saves * layers * output_bytes) / graph_bytes)))
        saved = saves * (layers - kept)
    print(json.dumps({"seconds": min(step() for _ in range(args.steps)), "kept": kept, "saved": saved}))


if __name__ == "__main__":
    main()
