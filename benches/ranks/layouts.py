"""Counts the bytes that a step sends under each layout of the tokens, beside those of a dense ring.

Arguments that this script does not know go to `dsv train`: name a trained run with --model, and its clips.
"""

import argparse

from steps import COUNTED_STEP, first_steps

LAYOUTS = ["frames", "patches", "strips"]
# Every rank has all heads, and no block sends its keys again to be recomputed.
JOB = ["parallel.head_ranks=1", "train.keep_blocks=1000", "attention.sparse_below=1"]
COLUMNS = {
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
    print("| Routing and layout, in MB |", " | ".join(COLUMNS), "| All | Of the ring's |\n" + "|---" * (len(COLUMNS) + 3) + "|")
    totals = []
    for name, settings in rows.items():
        sent = first_steps(args.dsv, COUNTED_STEP, JOB + settings, [*flags, f"--ranks={args.ranks}"])[-1]["bytes"]
        totals.append(sum(sent.values()))
        cells = [sum(sent.get(kind, 0) for kind in kinds) for kinds in COLUMNS.values()] + totals[-1:]
        print(f"| {name} |", " | ".join(f"{cell / 1e6:.1f}" for cell in cells), f"| {totals[-1] / totals[0]:.0%} |", flush=True)


if __name__ == "__main__":
    main()
