"""Times the step of a LoRA on a small card: `dsv train --lora`, and diffusers with peft and dense attention.

    python benches/wan/lora_step.py /tmp/wan 2>log

The script takes all of the card but `--memory`. `dsv` runs as its plan says, and `resident` and `streamed`
with none and with all of the frozen blocks on the host. Each goes from encoding a clip to its last sample.
`diffusers` and `compiled` attend with cuDNN, and `flash4` is compiled too.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from watch import PEERS, Card, print_head, print_row

OWN = {
    "dsv": [],
    "resident": ["train.keep_blocks=1", "train.stream_blocks=0"],
    "streamed": ["train.keep_blocks=1", "train.stream_blocks=1000"],
}
PEER_FLAGS = {"diffusers": [], "compiled": ["--compile"], "flash4": ["--compile", "--flash4"]}
SIDES = [*OWN, *PEER_FLAGS]
# What a process holds of the card before its first tensor.
CONTEXT_GIB = 0.5
# One dense step, and one sparse step that compiles its kernels.
UNTIMED_STEPS = 2
# Sparse from the second step on, at the full sparsity in every block, and with no work beside the steps.
SETTINGS = [
    "attention.ramp_steps=0",
    "attention.sparse_below=1",
    "sample.at_start=false",
    "sample.every=0",
    "sample.steps=1",
]


def measure_dsv(card: Card, args: argparse.Namespace, side: str, folder: Path) -> None:
    job = ["--model", args.pipeline, "--size", args.size, "--lora", str(args.rank), "--density", str(args.density)]
    job += [word for setting in SETTINGS + OWN[side] + args.set for word in ("--set", setting)]
    plan = json.loads(subprocess.check_output([args.dsv, "plan", *job, "--memory", str(args.memory - CONTEXT_GIB), "--json"]))
    metrics = folder / side / "metrics.jsonl"
    job += ["--limit", "1", "--steps", str(UNTIMED_STEPS + args.steps), "--dense-steps", "1", "--device", args.device]
    run = card.run([args.dsv, "train", *job, "--set", f"data.cache={folder / 'cache'}", "--out", metrics.parent], metrics)
    if run is None:
        return print_row(side, "failed")
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    # Between the end of the first step and that of the last.
    stepping = max((gib for gib, done in run.polls if 0 < done < len(steps)), default=float("nan"))
    timed = steps[UNTIMED_STEPS:]
    blocks = ", ".join(f"{plan[f'{how}_blocks']} {how}" for how in ("kept", "saved", "streamed", "offloaded"))
    seconds = sum(step["seconds"] for step in timed) / len(timed)
    print_row(side, seconds, f"{timed[-1]['density']:.3f}", run.peak(), stepping, plan["memory_gib"] + CONTEXT_GIB, blocks, run.seconds)


def measure_peer(card: Card, args: argparse.Namespace, side: str) -> None:
    job = [args.pipeline, "--size", args.size, "--rank", args.rank, "--steps", args.steps, "--device", args.device]
    run = card.run([sys.executable, PEERS / "wan_lora.py", *job, *PEER_FLAGS[side]])
    if run is None:
        return print_row(side, "failed")
    found = json.loads(next(line for line in run.log.splitlines() if line.startswith('{"seconds"')))
    print_row(side, found["seconds"], "1", run.peak(), run.peak(), "", f"{found['kept']} kept, {found['saved']} saved", run.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pipeline")
    parser.add_argument("--dsv", default="target/release/dsv")
    parser.add_argument("--14b", dest="large", action="store_true", help="by default run only dsv, in 24 GiB")
    parser.add_argument("--sides", nargs="+", choices=SIDES)
    parser.add_argument("--memory", type=float, metavar="GIB", help="by default 12")
    parser.add_argument("--size", default="81x480x832")
    parser.add_argument("--rank", type=int, default=32)
    parser.add_argument("--steps", type=int, default=4, help="those whose mean time counts; predictors learn in every fourth")
    parser.add_argument("--density", type=float, default=0.125)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a further setting of dsv's")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    args.memory = args.memory or (24 if args.large else 12)

    card = Card(args.device)
    card.leave(args.memory)
    print_head("Side", "Step, s", "Density", "Peak, GiB", "Peak in steps", "Plan and context", "Blocks", "Process, s")
    with tempfile.TemporaryDirectory() as folder:
        for side in dict.fromkeys(args.sides or (["dsv"] if args.large else SIDES)):
            if side in PEER_FLAGS:
                measure_peer(card, args, side)
            else:
                measure_dsv(card, args, side, Path(folder))


if __name__ == "__main__":
    main()
