"""Writes a Wan 2.1 pipeline of the real sizes with random weights, in bf16 but for the autoencoder.

    python benches/wan/random_wan.py tests/fixtures/wan-pipeline /tmp/wan

The tokenizer and the scheduler are those of the pipeline that is given.
"""

import argparse
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from safetensors.torch import save_file
from transformers import UMT5Config, UMT5EncoderModel

MODELS = {
    "1.3b": {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
    "14b": {"num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 40},
}
UMT5_XXL = {"d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
# Every tensor is a scaled part of one pool of normal values.
POOL = (1 << 24) + 1
SHARD_VALUES = 1 << 29
PROMPT = "a red fox"


def write_weights(model: torch.nn.Module, folder: Path, stem: str, pool: torch.Tensor) -> None:
    """`model` gives only the names and the shapes."""
    shards: list[dict[str, torch.Size]] = [{}]
    for name, parameter in model.named_parameters():
        if sum(shape.numel() for shape in shards[-1].values()) > SHARD_VALUES:
            shards.append({})
        shards[-1][name] = parameter.shape
    files = {name: f"{stem}-{at + 1:05}-of-{len(shards):05}.safetensors" for at, shard in enumerate(shards) for name in shard}
    starts = {name: 1009 * at for at, name in enumerate(files)}

    def values(name: str, shape: torch.Size) -> torch.Tensor:
        if "norm" in name and name.endswith("weight"):
            return torch.ones(shape, dtype=pool.dtype)
        deviation = 0.5 * (shape.numel() / shape[0]) ** -0.5 if len(shape) > 1 else 0.02
        return pool[starts[name] :][: shape.numel()].view(shape) * deviation

    def write(shard: dict[str, torch.Size]) -> None:
        tensors = {name: values(name, shape) for name, shape in shard.items()}
        save_file(tensors, folder / files[next(iter(shard))], {"format": "pt"})

    with ThreadPoolExecutor(min(8, torch.get_num_threads())) as threads:
        list(threads.map(write, shards))
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


@torch.no_grad()
def write_case(folder: Path, size: list[int]) -> None:
    """What PyTorch's encoders give in f32, for the test that `DSV_TEST_WAN` turns on."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    wan = WanPipeline.from_pretrained(folder, transformer=None, dtype=torch.float32, device_map=device)
    rgb = torch.randint(256, (*size, 3), device=device).float()
    latent = wan.vae.encode(rgb.permute(3, 0, 1, 2)[None] / 127.5 - 1).latent_dist.mode()
    mean, deviation = (latent.new_tensor(wan.vae.config[name])[:, None, None, None] for name in ("latents_mean", "latents_std"))
    case = {
        "rgb": rgb,
        "latent": (latent[0] - mean) / deviation,
        "decoded": wan.vae.decode(latent).sample[0].permute(1, 2, 3, 0) / 2 + 0.5,
        "text": wan.encode_prompt(PROMPT, do_classifier_free_guidance=False, max_sequence_length=512)[0][0],
    }
    save_file({name: x.contiguous() for name, x in case.items()}, folder / "case.safetensors", {"prompt": PROMPT})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("like", type=Path, help="any Wan pipeline's folder")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", choices=MODELS, default="1.3b")
    parser.add_argument("--layers", type=int, help="fewer blocks than the model has")
    parser.add_argument("--text-layers", type=int, default=24)
    parser.add_argument("--case", metavar="FRAMESxHEIGHTxWIDTH", help="also record what the encoders give for a clip of this size")
    args = parser.parse_args()

    for part in ("tokenizer", "scheduler"):
        shutil.copytree(args.like / part, args.out / part)
    shutil.copy(args.like / "model_index.json", args.out)
    words = json.loads((args.like / "text_encoder/config.json").read_text())["vocab_size"]
    torch.manual_seed(0)
    AutoencoderKLWan().save_pretrained(args.out / "vae")
    with torch.device("meta"):
        transformer = WanTransformer3DModel(**MODELS[args.model] | ({"num_layers": args.layers} if args.layers else {}))
        text = UMT5EncoderModel(UMT5Config(vocab_size=words, num_layers=args.text_layers, **UMT5_XXL))
    transformer.save_config(args.out / "transformer")
    text.config.save_pretrained(args.out / "text_encoder")
    largest = max(parameter.numel() for model in (transformer, text) for parameter in model.parameters())
    pool = torch.randn(POOL).bfloat16().repeat(largest // POOL + 2)
    write_weights(transformer, args.out / "transformer", "diffusion_pytorch_model", pool)
    write_weights(text, args.out / "text_encoder", "model", pool)
    if args.case:
        write_case(args.out, [int(side) for side in args.case.split("x")])


if __name__ == "__main__":
    main()
