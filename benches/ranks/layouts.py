"""Counts the bytes that a step sends under each layout of the tokens, beside those of a dense ring.

Arguments that this script does not know go to `dsv train`: name a trained run with --model, and its clips.
"""

import argparse

from steps import COUNTED_STEP, first_steps

LAYOUTS = ["frames", "strips", "patches", "boxes"]
# No block sends its keys again to be recomputed.
JOB = ["train.keep_blocks=1000", "attention.sparse_below=1"]
COLUMNS = {
    "Heads": ["heads"],
    "Keys": ["keys"],
    "Their gradients": ["key_gradients"],
    "Tail, both ways": ["tail", "tail_gradients"],
    "Summaries and masks": ["summaries", "demands"],
    "Learning": ["learning"],
    "Weights' gradients": ["collectives"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--dsv", default="target/release/dsv")
    parser.add_argument("--ranks", type=int, default=8)
    args, flags = parser.parse_known_args()

    rows = {"Dense, `ring`": ["parallel.routing=ring", "attention.mode=dense"]}
    rows |= {f"`direct`, `{layout}`": ["parallel.routing=direct", f"parallel.layout={layout}"] for layout in LAYOUTS}
    rows = {name: ["parallel.head_ranks=1", *settings] for name, settings in rows.items()} | {"As planned, by default": []}
    titles = ["Routing and layout, in MB", "Density", *COLUMNS, "All", "Of the ring's", "The same for attention alone"]
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
    ring: list[int] = []
    for name, settings in rows.items():
        step = first_steps(args.dsv, COUNTED_STEP, JOB + settings, [*flags, f"--ranks={args.ranks}"])[-1]
        sent = step["bytes"]
        totals = [sum(sent.values()), sum(sent.values()) - sent["collectives"]]
        ring = ring or totals
        sizes = [sum(sent.get(kind, 0) for kind in kinds) for kinds in COLUMNS.values()] + totals[:1]
        cells = [f"{size / 1e6:.1f}" for size in sizes] + [f"{own / dense:.1%}" for own, dense in zip(totals, ring, strict=True)]
        print(f"| {name} | {step['density']:.3f} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
