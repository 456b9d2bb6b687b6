"""From a prompt to a video file with diffusers' WanPipeline, as fast as a user can make it.

Every model is in bf16 and stays on the GPU, and the autoencoder has its channels last. The dense steps
attend with cuDNN, and the others with sparse FlashAttention-4. The flags are those of `dsv sample`.
"""

import argparse
import importlib
import itertools
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from diffusers import WanPipeline
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel

FPS = 16
# FlashAttention-4 then keeps its kernels on disk, as dsv and torch.compile do.
os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")


def write(frames: torch.Tensor, path: str) -> None:
    """`frames` is [frames, height, width, 3], in bytes."""
    if path.endswith(".mp4"):
        source = f"-f rawvideo -pix_fmt rgb24 -s {frames.shape[2]}x{frames.shape[1]} -r {FPS} -i pipe:0"
        subprocess.run(["ffmpeg", *f"-v error {source} -pix_fmt yuv420p".split(), path], input=frames.numpy().tobytes(), check=True)
        return
    with ThreadPoolExecutor() as threads:
        first, *rest = threads.map(lambda frame: Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE), frames.numpy())
    first.save(path, save_all=True, append_images=rest, duration=1000 / FPS, loop=0, optimize=False)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipeline")
    for flag, kind in [("prompt", str), ("out", str), ("size", str), ("steps", int), ("dense-steps", int), ("density", float), ("device", str)]:
        parser.add_argument(f"--{flag}", type=kind, required=True)
    parser.add_argument("--compile", action="store_true", help="the transformer's blocks, with torch.compile")
    args = parser.parse_args()
    frames, height, width = map(int, args.size.split("x"))
    marks = [time.perf_counter()]

    def mark() -> None:
        if args.device == "cuda":
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    def after_steps(done: int) -> dict[str, Any]:
        if done == args.dense_steps and args.density < 1:
            importlib.import_module("flash4").use_in_wan(args.density)
        return {}

    wan = WanPipeline.from_pretrained(args.pipeline, dtype=torch.bfloat16, device_map=args.device)
    wan.set_progress_bar_config(disable=True)
    wan.transformer.fuse_qkv_projections()
    for layer in wan.vae.decoder.modules():
        if isinstance(layer, (torch.nn.Conv2d, torch.nn.Conv3d)):
            layer.to(memory_format=torch.channels_last_3d if layer.weight.dim() == 5 else torch.channels_last)
    if args.compile:
        wan.transformer.compile_repeated_blocks(dynamic=False)
    mark()
    text, negative = wan.encode_prompt(args.prompt, "", max_sequence_length=512)
    mark()
    after_steps(0)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        latent = wan(
            prompt_embeds=text,
            negative_prompt_embeds=negative,
            num_frames=frames,
            height=height,
            width=width,
            num_inference_steps=args.steps,
            output_type="latent",
            callback_on_step_end=lambda _wan, step, *_: after_steps(step + 1),
        ).frames
    mark()
    mean, deviation = (latent.new_tensor(wan.vae.config[name])[:, None, None, None] for name in ("latents_mean", "latents_std"))
    video = wan.vae.decode((latent * deviation + mean).bfloat16()).sample[0]
    video = (video.float() * 127.5 + 128).byte().permute(1, 2, 3, 0).contiguous().cpu()
    mark()
    write(video, args.out)
    mark()
    parts = [end - start for start, end in itertools.pairwise(marks)]
    print("loading took {:.2f} s, the prompt {:.2f} s; the steps then took {:.2f} s, decoding {:.2f} s and writing {:.2f} s".format(*parts))


if __name__ == "__main__":
    main()
