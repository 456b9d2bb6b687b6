"""Trains the default recipe and its baselines, each from step 1, and compares their loss and time.

Arguments that this script does not know go to `dsv train`. A study that was stopped goes on when it
is started again. It prints a table, and writes study.json and one report for each seed to --out.
"""

import argparse
import json
import math
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import runs
from runs import Json

# What each arm changes in the defaults. The window's density is at least the default's.
ARMS = {
    "sparse": [],
    "window": ["--attention=window", "--density=0.125"],
    "half": ["--set=attention.mean_density=0.06"],
    "learned": ["--set=attention.selector=learned", "--dense-steps=0"],
    "no-tail": ["--set=attention.tail=false"],
    "version-1": ["--set=version=1"],
}
COLUMNS = {
    "seed": "",
    "arm": "",
    "sparse_steps": ".1%",
    "density": ".3f",
    "held_out_loss": ".4f",
    "over_dense": "+.2%",
    "seconds": ".0f",
    "sparse_seconds_to_this_loss": ".0f",
    "frechet_frames": ".1f",
    "frechet_changes": ".1f",
    "psnr": ".1f",
    "sampling_speedup": ".2f",
}


class Study:
    def __init__(self, arguments: argparse.Namespace, flags: list[str]) -> None:
        self.arguments, self.flags = arguments, flags
        self.slots = threading.Semaphore(arguments.jobs)
        # Runs that share a device slow each other.
        self.timed = arguments.jobs == 1

    def dsv(self, *words: object) -> str:
        command = [self.arguments.dsv, *map(str, words)]
        with self.slots:
            return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def train(self, run: Path, steps: int, *flags: object) -> Path:
        if runs.saved_step(run) < steps:
            self.dsv("train", *flags, "--out", run, "--resume", "--steps", steps, "--device", self.arguments.device)
        return run

    def arm(self, seed: int, name: str, flags: list[str]) -> Path:
        run, steps = self.arguments.out / f"seed-{seed}" / name, self.arguments.steps
        return self.train(run, steps, *self.flags, *flags, "--seed", seed, f"--set=train.decay_steps={steps}")

    def seconds_to_match(self, sparse: Path, other: Path) -> float | None:
        """If it must, a copy trains on at the last rate, until it has the other's last loss or has used its time."""
        run, goal, steps = sparse, runs.final_loss(other), self.arguments.steps
        while runs.seconds_to(goal, run) is None and runs.seconds(run) < runs.seconds(other):
            steps += math.ceil(self.arguments.steps / 10)
            run = self.train(runs.branch(sparse, "sparse-longer"), steps)
        return runs.seconds_to(goal, run)

    def row(self, run: Path, seed: int, dense: Path) -> Json:
        loss, sparse = runs.final_loss(run), run.with_name("sparse")
        row = {"seed": seed, "arm": run.name, "sparse_steps": runs.sparse_share(run), "density": runs.density(run)}
        row |= {"held_out_loss": loss, "over_dense": loss / runs.final_loss(dense) - 1}
        if self.timed:
            row["seconds"] = runs.seconds(run)
            if run == dense or run.name == "version-1":
                row["sparse_seconds_to_this_loss"] = self.seconds_to_match(sparse, run)
        return row | self.samples(run) if self.arguments.samples else row

    def samples(self, run: Path) -> Json:
        flags = "--json", "--samples", self.arguments.samples, "--device", self.arguments.device
        (run / "eval.json").write_text(text := self.dsv("eval", run, *flags))
        found = json.loads(text)["samples"]
        row = {name: found["own"][name] for name in ("frechet_frames", "frechet_changes")} | {"psnr": found["psnr"]}
        if found["dense"] and self.timed:
            row["sampling_speedup"] = found["dense"]["seconds"] / found["own"]["seconds"]
        return row

    def of_seed(self, seed: int) -> list[Json]:
        arms = {"dense": ["--attention=dense"]}
        for rate in self.arguments.dense_rates:
            arms[f"dense-{rate}"] = ["--attention=dense", f"--set=train.learning_rate={rate}"]
        arms |= {name: ARMS[name] for name in ["sparse", *self.arguments.baselines]}
        with ThreadPoolExecutor(self.arguments.jobs) as pool:
            trained = list(pool.map(lambda name: self.arm(seed, name, arms[name]), arms))
        dense = min((run for run in trained if run.name.startswith("dense")), key=runs.final_loss)
        self.dsv("report", *trained, "--out", dense.with_name("report.html"))
        return [self.row(run, seed, dense) for run in trained]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--dsv", default="dsv", help="the program to run")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--baselines", nargs="*", choices=list(ARMS)[1:], default=["window"])
    parser.add_argument("--dense-rates", type=float, nargs="*", default=[], help="more rates for dense; the best counts")
    parser.add_argument("--samples", type=int, default=0, help="videos for each Fréchet distance")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once; with several, no time is reported")
    arguments, flags = parser.parse_known_args()
    if arguments.steps < 2:
        parser.error("--steps is at least 2")
    if arguments.jobs < 1:
        parser.error("--jobs is at least 1")
    study = Study(arguments, flags)
    try:
        with ThreadPoolExecutor(arguments.jobs) as pool:
            rows = [row for found in pool.map(study.of_seed, arguments.seeds) for row in found]
        (arguments.out / "study.json").write_text(json.dumps({"version": 2, "rows": rows}, indent=1))
    except (subprocess.CalledProcessError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for row in rows:
        cells = ("" if row.get(name) is None else format(row[name], form) for name, form in COLUMNS.items())
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
