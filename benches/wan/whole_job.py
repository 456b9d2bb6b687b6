"""Times the job from a prompt to a video file: `dsv sample --density`, and diffusers with sparse FlashAttention-4.

    python benches/wan/whole_job.py /tmp/wan --size 81x720x1280 2>log

Each side is a process of its own, and the table goes to standard output as its rows are measured.
The file is an MP4 where there is FFmpeg, and otherwise a GIF.
"""

import argparse
import os
import re
import shutil
import sys
import tempfile

from watch import PEERS, Card, print_head, print_row

SIDES = ["dsv", "diffusers", "compiled"]
# Both sides print these.
PARTS = [r"loading took ([\d.]+) s", r"the prompt ([\d.]+) s", r"steps .*took ([\d.]+) s", r"decoding ([\d.]+) s", r"writing ([\d.]+) s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pipeline")
    parser.add_argument("--dsv", default="target/release/dsv")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES, help="name one twice to see it with warm caches")
    parser.add_argument("--size", default="81x480x832")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--dense-steps", type=int, help="by default a fifth")
    parser.add_argument("--density", type=float, default=0.125)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()

    # The peer would otherwise compile its Python sources at every start.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    card = Card(args.device)
    dense_steps = args.steps // 5 if args.dense_steps is None else args.dense_steps
    peer = [sys.executable, PEERS / "wan_sample.py"]
    programs = {"dsv": [args.dsv, "sample"], "diffusers": peer, "compiled": [*peer, "--compile"]}
    job = [args.pipeline, "--prompt", "a red fox", "--size", args.size, "--steps", args.steps, "--dense-steps", dense_steps]
    job += ["--density", args.density, "--device", args.device]
    print_head("Side", "Process, s", "Loading", "Prompt", "Sampling", "Decoding", "Writing", "Start and exit", "Peak, GiB")
    for side in args.sides:
        with tempfile.TemporaryDirectory() as folder:
            run = card.run([*programs[side], *job, "--out", f"{folder}/video.{'mp4' if shutil.which('ffmpeg') else 'gif'}"])
        if run is None:
            print_row(side, "failed")
            continue
        parts = [float(re.findall(part, run.log)[-1]) for part in PARTS]
        print_row(side, run.seconds, *parts, run.seconds - sum(parts), run.peak())


if __name__ == "__main__":
    main()
