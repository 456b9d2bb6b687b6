"""Checks dsv against diffusers and peft on the tiny Wan pipeline. The one argument is the program."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import peft
import torch
from diffusers import (
    AutoencoderKLWan,
    UniPCMultistepScheduler,
    WanPipeline,
    WanTransformer3DModel,
)
from diffusers.loaders.single_file_utils import (
    convert_wan_transformer_to_diffusers,
    convert_wan_vae_to_diffusers,
)
from safetensors.torch import load_file, save_file

DSV = os.path.abspath(sys.argv.pop(1))
WAN = Path(__file__).resolve().parents[3] / "tests/fixtures/wan-pipeline"
PROMPT = "a red fox"
TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"]
TRAIN = "--model wan --size 5x32x32 --limit 3 --device cpu --set sample.every=0 --set train.learning_rate=0.01"
torch.set_grad_enabled(False)


def dsv(words, *more):
    done = subprocess.run([DSV, *words.split(), *more], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def noise(size):
    frames, height, width = size
    return torch.randn(1, 4, frames // 4 + 1, height // 8, width // 8, generator=torch.Generator().manual_seed(0))


def ours(model, flags="", *more, size=(5, 32, 48)):
    save_file({"noise": noise(size)}, "noise.safetensors")
    files = "--out video.gif --latents noise.safetensors --save-latents latents.safetensors"
    dsv(f"sample {model} --device cpu --size {'x'.join(map(str, size))} {files} {flags}", "--prompt", PROMPT, *more)
    return load_file("latents.safetensors")["latents"].clone()


def theirs(pipeline, size=(5, 32, 48), **options):
    frames, height, width = size
    return pipeline(PROMPT, num_frames=frames, height=height, width=width, latents=noise(size), output_type="latent", **options).frames


def pipeline():
    loaded = WanPipeline.from_pretrained("wan")
    loaded.set_progress_bar_config(disable=True)
    return loaded


def original(layer):
    for new, old in [("attn1", "self_attn"), ("attn2", "cross_attn"), ("to_out.0", "o"), ("to_", ""), ("net.0.proj", "0"), ("net.2", "2")]:
        layer = layer.replace(new, old)
    return layer


class Interop(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        os.chdir(folder.name)
        shutil.copytree(WAN, "wan")
        torch.manual_seed(0)

    def assert_same(self, found, expected, other=None):
        """`other` is the result without what is tested, which must be told apart."""
        self.assertLess((found - expected).abs().max(), 1e-3)
        if other is not None:
            self.assertGreater((other - expected).abs().max(), 1e-2)

    def test_a_pipeline_samples_as_diffusers_does(self):
        wan = pipeline()
        plain = theirs(wan)
        self.assert_same(ours("wan"), plain)
        self.assert_same(ours("wan", "--negative-prompt dog"), theirs(wan, negative_prompt="dog"), plain)
        for order in (1, 3):
            wan.scheduler = UniPCMultistepScheduler.from_config(wan.scheduler.config, solver_order=order, flow_shift=5.0)
            wan.scheduler.save_pretrained("wan/scheduler")
            self.assert_same(ours("wan", "--steps 7"), theirs(wan, num_inference_steps=7), plain)

    def test_adapters_in_every_layout(self):
        config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=TARGETS, init_lora_weights=False)
        adapted = peft.get_peft_model(pipeline().transformer, config)
        adapted.save_pretrained("peft")
        state = {key.removeprefix("base_model.model."): x for key, x in peft.get_peft_model_state_dict(adapted).items()}
        WanPipeline.save_lora_weights("diffusers", state, transformer_lora_adapter_metadata=config.to_dict())
        for file, named in [("comfy", "diffusion_model.{}".format), ("musubi", lambda it: "lora_unet_" + it.replace(".", "_"))]:
            tensors = {}
            for key, x in state.items():
                layer, factor = key.split(".lora_")
                tensors[f"{named(original(layer))}.lora_{'down' if factor[0] == 'A' else 'up'}.weight"] = x
                tensors[f"{named(original(layer))}.alpha"] = torch.tensor(5)
            save_file(tensors, f"{file}.safetensors")

        plain = theirs(pipeline(), num_inference_steps=4)
        for name in ("diffusers", "comfy.safetensors", "musubi.safetensors"):
            wan = pipeline()
            wan.load_lora_weights(name, adapter_name="one", **({"weight_name": "pytorch_lora_weights.safetensors"} if "." not in name else {}))
            wan.set_adapters("one", 0.7)
            expected = theirs(wan, num_inference_steps=4)
            self.assert_same(ours("wan", f"--steps 4 --lora {name}:0.7"), expected, plain)
        self.assert_same(ours("wan", "--steps 4 --lora peft:0.3 --lora peft:0.4"), expected)

        # A run that goes on from them at a rate of 0 exports them again, at any rank and alpha.
        dsv(f"train {TRAIN} --from-lora musubi.safetensors --lora 4 --set lora.alpha=2 --set train.learning_rate=0 --steps 1 --out run")
        again = dsv("export run --out again")
        self.assert_same(ours("wan", f"--steps 4 --lora {again}:0.7"), expected)

    def test_exported_adapters_load_in_diffusers(self):
        dsv(f"train {TRAIN} --lora 2 --steps 12 --attention dense --out run")
        flags = "--steps 4 --guidance 5 --set sample.solver=unipc"
        trained, plain = ours("run", flags), theirs(pipeline(), num_inference_steps=4)
        for form in ("diffusers", "comfyui"):
            file = Path(dsv(f"export run --format {form} --out {form}"))
            wan = pipeline()
            wan.load_lora_weights(file.parent, weight_name=file.name)
            self.assert_same(trained, theirs(wan, num_inference_steps=4), plain)
        self.assertIn("diffusion_model.blocks.0.self_attn.q.lora_A.weight", load_file(file))
        halved = load_file(dsv("export run --format comfyui --dtype bf16 --out halved"))
        self.assertTrue(all(torch.equal(x.bfloat16(), halved[key]) for key, x in load_file(file).items()))

    def test_single_files_and_variants(self):
        dsv(f"train {TRAIN} --set train.learning_rate=0 --steps 1 --out run")
        state = load_file(dsv("export run --format comfyui --out comfy"))
        wan = pipeline()
        converted = convert_wan_transformer_to_diffusers(dict(state))
        torch.testing.assert_close(converted, dict(wan.transformer.state_dict()), rtol=0, atol=0)
        self.assertFalse([key for key in state if "attn1" in key or "condition" in key or "norm2" in key or "table" in key])

        flags = "--steps 3 --autoencoder wan --text-encoder wan"
        plain = theirs(wan, num_inference_steps=3)
        for dtype, scale_name in [(torch.float8_e4m3fn, "scale_weight"), (torch.float8_e4m3fn, "weight_scale"), (torch.float8_e5m2, None)]:
            stored, meant = dict(state), dict(state)
            for key in [key for key, x in state.items() if x.ndim == 2]:
                scale = state[key].abs().max() / 448 if scale_name else 1
                stored[key] = (state[key] / scale).to(dtype)
                meant[key] = stored[key].float() * scale
                if scale_name:
                    stored |= {key.removesuffix("weight") + scale_name: scale, "scaled_fp8": torch.zeros(2, dtype=dtype)}
            save_file({f"model.diffusion_model.{key}": x for key, x in stored.items()}, "comfy/fp8.safetensors")
            wan.transformer.load_state_dict(convert_wan_transformer_to_diffusers(meant))
            self.assert_same(ours("comfy/fp8.safetensors", flags), theirs(wan, num_inference_steps=3), plain)

        os.mkdir("original")
        save_file(state, "original/diffusion_pytorch_model.safetensors")
        Path("original/config.json").write_text(json.dumps({"_class_name": "WanModel", "model_type": "t2v", "dim": 24, "num_heads": 2}))
        self.assert_same(ours("original", flags), plain)
        for variant, shard in [("fp16", "40KB"), ("ema", "40KB"), ("ema", "1GB")]:
            pipeline().transformer.save_pretrained(variant + shard, variant=variant, max_shard_size=shard)
            self.assert_same(ours(variant + shard, flags), plain)

    def test_the_autoencoder_as_one_file(self):
        vae = AutoencoderKLWan(base_dim=4)
        vae.save_pretrained("vae")
        # diffusers' converter picks the original names out of all that could be one.
        blocks = [f"{half}.{part}.{at}" for half in ("encoder", "decoder") for part in ("middle", "downsamples", "upsamples", "head") for at in range(15)]
        layers = ["residual.0", "residual.2", "residual.3", "residual.6", "shortcut", "resample.1", "time_conv", "norm", "to_qkv", "proj"]
        stems = ["conv1", "conv2", "encoder.conv1", "decoder.conv1", *blocks, *(f"{block}.{layer}" for block in blocks for layer in layers)]
        originals = convert_wan_vae_to_diffusers({name: name for stem in stems for name in (f"{stem}.weight", f"{stem}.bias", f"{stem}.gamma")})
        save_file({originals[key]: x for key, x in vae.state_dict().items()}, "vae.safetensors")
        for name in ("vae", "vae.safetensors"):
            dsv(f"train --autoencoder {name} --size 5x32x32 --limit 2 --steps 2 --device cpu --out {name}-run --set data.cache={name}-cache")
        self.assertEqual(Path("vae-run/sample.gif").read_bytes(), Path("vae.safetensors-run/sample.gif").read_bytes())

    def test_weights_in_bf16_sample_as_their_values_in_f32(self):
        model = pipeline().transformer.to(torch.bfloat16)
        for name in ("rounded", "widened"):
            shutil.copytree("wan", name, ignore=shutil.ignore_patterns("transformer"))
            model.save_pretrained(f"{name}/transformer")
            model = model.float()
        for frozen in ("f32", "bf16", "fp8"):
            flags = f"--steps 2 --set frozen={frozen}"
            self.assertTrue(torch.equal(ours("rounded", flags), ours("widened", flags)))

    def test_an_export_stays_sparse_in_diffusers(self):
        sparse = "--set attention.sparse_below=1 --set attention.ramp_steps=0 --set attention.mean_density=0.4 --dense-steps 2"
        cases = [
            ("--set attention={unit='tile64',group=64,near=1}", (9, 208, 240)),
            ("--set attention={selector='pooled',near=1}", (13, 256, 256)),
            ("--set attention={selector='pooled',tail=false,dense_blocks=[0]}", (9, 208, 240)),
            ("--set attention={unit='key',group=32,near=1,predictor={loss='cosine'}}", (5, 176, 208)),
            ("--attention window", (9, 208, 240)),
        ]
        for at, (settings, size) in enumerate(cases):
            with self.subTest(settings):
                dsv(f"train {TRAIN} --steps 3 --set sample.steps=1 {sparse} {settings} --out run{at}")
                dsv(f"export run{at} --out made{at}")
                flags = "--steps 2 --guidance 5 --set sample.solver=unipc"
                expected = ours(f"run{at}", flags, size=size)
                self.assertTrue(torch.equal(ours(f"made{at}", flags, size=size), expected))
                wan = pipeline()
                wan.transformer = WanTransformer3DModel.from_pretrained(f"made{at}")
                dense = theirs(wan, size, num_inference_steps=2)
                sys.path.insert(0, f"made{at}")
                importlib.import_module("dsv_attention").install(wan.transformer, f"made{at}" if at else None)
                self.assert_same(theirs(wan, size, num_inference_steps=2), expected, dense)


unittest.main()
