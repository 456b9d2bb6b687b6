"""Draws the held-out loss of a study's dense arms, and how far each other arm lies from it. Needs Matplotlib."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import runs
from matplotlib.axes import Axes

COLOURS = {"dense": "#444444", "sparse": "#0072b2", "window": "#d55e00", "half": "#009e73", "learned": "#cc79a7"}
DASHES = ["-", "--", ":", "-."]


def draw(seed: Path, dashes: str, losses: Axes, gaps: Axes) -> None:
    dense = runs.held_out_losses(seed / "dense")
    # The untrained model's loss would flatten the rest.
    steps = list(dense)[1:]
    label = seed.name.replace("-", " ")
    losses.plot(steps, [dense[step] for step in steps], dashes, color=COLOURS["dense"], label=f"dense, {label}")
    for arm, colour in COLOURS.items():
        if arm == "dense" or not (seed / arm).exists():
            continue
        own = runs.held_out_losses(seed / arm)
        later = [step for step in steps if step in own]
        over = [100 * (own[step] / dense[step] - 1) for step in later]
        gaps.plot(later, over, dashes, marker=".", color=colour, label=f"{arm}, {label}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("study", type=Path, help="the --out of study.py")
    parser.add_argument("--out", type=Path, required=True, help="an SVG or PNG file")
    arguments = parser.parse_args()
    seeds = sorted(arguments.study.glob("seed-*"))
    if not 0 < len(seeds) <= len(DASHES):
        parser.error(f"{arguments.study} holds {len(seeds)} seeds, and a chart takes 1 to {len(DASHES)}")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dsv", "font.size": 9})
    figure, (losses, gaps) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    gaps.axhline(0, color=COLOURS["dense"], linewidth=0.8)
    try:
        for seed, dashes in zip(seeds, DASHES):
            draw(seed, dashes, losses, gaps)
        for axes, title in (losses, "Held-out loss"), (gaps, "Over dense, %"):
            axes.set(title=title, xlabel="Step")
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(frameon=False, fontsize="small")
        figure.savefig(arguments.out, metadata={"Date": None, "Creator": None})
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
