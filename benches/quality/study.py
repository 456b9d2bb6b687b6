"""Trains dense, sparse and windowed arms from one stage 1, and compares their quality and time.

Arguments that this script does not know go to `dsv train`. A study that was stopped goes on when it
is started again. It prints a table, and writes study.json and one report for each seed to --out.
"""

import argparse
import json
import math
import statistics
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import runs
from runs import Json

PAPER = ["--set", "attention.predictor.loss=cosine"]
NO_TAIL = ["--set", "attention.tail=false"]
BASELINES = ["window", "paper", "no-tail"]
COLUMNS = {
    "seed": "",
    "arm": "",
    "switch": "",
    "density": ".3f",
    "held_out_loss": ".4f",
    "over_dense": "+.2%",
    "seconds": ".0f",
    "seconds_to_dense_loss": ".0f",
    "skill": ".3f",
    "pooled_skill": ".3f",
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
        self.dsv("train", *flags, "--out", run, "--resume", "--steps", steps, "--device", self.arguments.device)
        return run

    def fresh(self, run: Path, seed: int, *flags: object) -> Path:
        """Stage 1 ends by itself, but half way at the latest."""
        steps = self.arguments.steps
        bounds = f"--set=attention.max_dense_steps={steps // 2}", f"--set=train.decay_steps={steps}"
        return self.train(run, steps, *self.flags, *flags, "--seed", seed, *bounds)

    def arm(self, start: Path, name: str, *flags: object) -> Path:
        return self.train(runs.branch(start, name), self.arguments.steps, *flags)

    def catch_up(self, sparse: Path, dense: Path) -> float | None:
        """Trains a copy on, at the last learning rate, until it has dense's loss or has used dense's time."""
        run, goal, steps = sparse, runs.final_loss(dense), self.arguments.steps
        limit = dense_seconds(dense)
        while runs.seconds_to(goal, run) is None and runs.seconds(run) < limit:
            run, steps = runs.branch(sparse, "sparse-longer"), steps + max(1, self.arguments.steps // 10)
            if steps > runs.saved_step(run):
                self.train(run, steps)
        return runs.seconds_to(goal, run)

    def row(self, run: Path, seed: int, dense: Path) -> Json:
        loss = runs.final_loss(run)
        row = {"seed": seed, "arm": run.name, "switch": runs.switch(run), "density": runs.sparse_density(run)}
        row |= {"held_out_loss": loss, "over_dense": loss / runs.final_loss(dense) - 1}
        if self.timed:
            row["seconds"] = dense_seconds(run) if run == dense else runs.seconds(run)
            if run.name == "sparse":
                row["seconds_to_dense_loss"] = self.catch_up(run, dense)
        if run.name not in ("dense", "window") or self.arguments.samples:
            row |= self.evaluation(run)
        return row

    def evaluation(self, run: Path) -> Json:
        flags = "--json", "--samples", self.arguments.samples, "--device", self.arguments.device
        (run / "eval.json").write_text(text := self.dsv("eval", run, *flags))
        found = json.loads(text)
        row = {name: found[name] for name in ("skill", "pooled_skill")}
        if samples := found["samples"]:
            row |= {name: samples["own"][name] for name in ("frechet_frames", "frechet_changes")}
            row["psnr"] = samples["psnr"]
            if samples["dense"] and self.timed:
                row["sampling_speedup"] = samples["dense"]["seconds"] / samples["own"]["seconds"]
        return row

    def of_seed(self, seed: int) -> list[Json]:
        folder, others = self.arguments.out / f"seed-{seed}", self.arguments.baselines
        with ThreadPoolExecutor(len(others) + 2) as pool:
            sparse = folder / "sparse"
            training = pool.submit(self.fresh, sparse, seed)
            # The others go on from stage 1, whose checkpoints the sparse arm soon removes.
            while wait([training], timeout=2).not_done:
                if (sparse / "metrics.jsonl").exists() and runs.switch(sparse):
                    break
            if training.done():
                training.result()
            switch = runs.switch(sparse)
            start = runs.branch(sparse, "start", switch)
            dense = pool.submit(self.arm, start, "dense", "--attention", "dense")
            later, then = [], ("--dense-steps", switch)
            if "window" in others:
                window = "--attention", "window", "--density", self.arguments.window_density
                later.append(pool.submit(self.arm, start, "window", *then, *window))
            if "no-tail" in others:
                later.append(pool.submit(self.arm, start, "no-tail", *then, *NO_TAIL))
            if "paper" in others and seed == self.arguments.seeds[0]:
                later.append(pool.submit(self.fresh, folder / "paper", seed, *then, *PAPER))
            rows = [self.row(run, seed, dense.result()) for run in (training.result(), dense.result())]
            rows += [self.row(arm.result(), seed, dense.result()) for arm in later]
        self.dsv("report", dense.result(), sparse, *(arm.result() for arm in later), "--out", folder / "report.html")
        return rows


def dense_seconds(dense: Path) -> float:
    """The shared steps trained predictors, which a dense run would not pay for, so they count as its own do."""
    shared = runs.saved_step(dense.with_name("start"))
    own = [step["seconds"] for step in runs.metrics(dense)[shared:]]
    return float(shared * statistics.median(own) + math.fsum(own))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--dsv", default="dsv", help="the program to run")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=["window", "paper"])
    parser.add_argument("--window-density", type=float, default=9 / 64, help="at least the sparse arm's density")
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
        (arguments.out / "study.json").write_text(json.dumps({"version": 1, "rows": rows}, indent=1))
    except (subprocess.CalledProcessError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for row in rows:
        cells = ("" if row.get(name) is None else format(row[name], form) for name, form in COLUMNS.items())
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
