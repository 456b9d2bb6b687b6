"""Checks that a run trained on the built-in clips draws the colour and the direction that it is asked for.

It samples each colour in each direction, and judges the pixels alone. Needs NumPy and Pillow.
Arguments that this script does not know go to `dsv sample`.
"""

import argparse
import itertools
import json
import subprocess
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

# As in crates/dsv-data/src/rendered.rs.
BACKGROUND = (24, 24, 32)
COLOURS = {
    "red": (235, 45, 45),
    "green": (45, 215, 65),
    "blue": (55, 95, 245),
    "yellow": (245, 225, 45),
    "purple": (190, 60, 225),
    "white": (240, 240, 240),
}
SHAPES = ["circle", "square", "triangle"]
# A pixel this far from the background belongs to the shape.
CONTRAST = 100
# A real clip's shape crosses about 0.3 of the frame. One that moves less than this stands still.
LEAST_MOTION = 0.05


def read(path: Path) -> np.ndarray:
    with Image.open(path) as gif:
        return np.stack([np.asarray(frame.convert("RGB"), float) for frame in ImageSequence.Iterator(gif)])


def background_error(video: np.ndarray) -> float:
    """The median distance of a pixel from the background's colour, in levels of 255. A shape covers about a quarter."""
    return float(np.median(np.sqrt(np.mean((video - BACKGROUND) ** 2, axis=-1))))


def judge(video: np.ndarray) -> tuple[str, str]:
    """The shape's colour, and the way that its centre moves."""
    shape = np.linalg.norm(video - BACKGROUND, axis=-1) > CONTRAST
    frames, rows, columns = np.nonzero(shape)
    if len(set(frames)) < 2:
        return "nothing", "still"
    seen = np.median(video[shape], axis=0)
    colour = min(COLOURS, key=lambda name: float(np.linalg.norm(seen - COLOURS[name])))
    count, height, width = shape.shape
    down, right = (np.polyfit(frames / count, place, 1)[0] for place in (rows / height, columns / width))
    motions = {"still": LEAST_MOTION, "left": -right, "right": right, "up": -down, "down": down}
    return colour, max(motions, key=lambda name: motions[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("run", type=Path)
    parser.add_argument("--dsv", default="dsv", help="the program to run")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the prompts and the samples")
    arguments, flags = parser.parse_known_args()
    pairs = zip(itertools.product(COLOURS, ["left", "right", "up", "down"]), itertools.cycle(SHAPES))
    wanted = {f"a {colour} {shape} moving {way}": (colour, way) for (colour, way), shape in pairs}
    prompts, videos = arguments.out / "prompts.txt", arguments.out / "videos"
    arguments.out.mkdir(parents=True, exist_ok=True)
    prompts.write_text("\n".join(wanted))
    command = [arguments.dsv, "sample", arguments.run, "--prompts", prompts, "--gif", "--out", videos, *flags]
    if subprocess.run(command, check=False, stdout=subprocess.DEVNULL).returncode:
        raise SystemExit(1)
    right, errors = 0, []
    for video in json.loads(videos.with_suffix(".json").read_text())["videos"]:
        pixels = read(videos / video["file"])
        found = judge(pixels)
        errors.append(background_error(pixels))
        right += found == wanted[video["prompt"]]
        print(f"{video['prompt']:34} {found[0]:8} {found[1]}")
    print(f"the background is off by {np.mean(errors):.1f} levels of 255")
    print(f"{right} of {len(wanted)} have the right colour and direction")


if __name__ == "__main__":
    main()
