"""Times a step of wan-1.3b at 32,768 tokens on one rank, and on two sharded ranks that share its GPU.

The two do one rank's arithmetic between them, so their extra time is the runtime's overhead.
Arguments that this script does not know go to `dsv train`.
"""

import argparse
import statistics

from steps import COUNTED_STEP, first_steps

# The first steps compile kernels.
UNTIMED_STEPS, STEPS = 3, 9
JOB = [
    "model.preset=wan-1.3b",
    "data.size=32x256x256",
    "data.subset.limit=2",
    "data.held_out=0.0",
    "codec.factor=4",
    "codec.channels=16",
    "attention.mean_density=0.1",
    "attention.sparse_below=1",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--dsv", default="target/release/dsv")
    parser.add_argument("--transports", nargs="+", choices=["copy-engine", "nccl", "host"], default=["copy-engine", "nccl"])
    args, flags = parser.parse_known_args()

    print("| Ranks | Step, s | Of one rank's speed | Last loss | Exchanges | Host waits | Sent, MB |\n" + "|---" * 7 + "|")
    rows: dict[str, list[str]] = {"One": []}
    rows |= {f"Two, {it}": ["--ranks=2", "--set=parallel.shard=true", f"--set=parallel.transport={it}"] for it in args.transports}
    alone = 0.0
    for name, ranks in rows.items():
        steps = first_steps(args.dsv, STEPS, JOB, flags + ranks)
        seconds = statistics.median(step["seconds"] for step in steps[UNTIMED_STEPS:])
        alone = alone or seconds
        counts, sent = (steps[COUNTED_STEP - 1].get(key) or {} for key in ("counts", "bytes"))
        cells = f"{counts.get('exchanges', '')} | {counts.get('host_waits', '')} | {sum(sent.values()) / 1e6:.0f}"
        print(f"| {name} | {seconds:.3f} | {alone / seconds:.2f} | {steps[-1]['loss']:.5f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
