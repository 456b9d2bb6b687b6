"""Trains dense, sparse and windowed arms from one start, and compares their quality and time.

Arguments that this script does not know go to `dsv train`. A study that was stopped goes on when it
is started again. It prints a table, and writes study.json and one report for each seed to --out.
"""

import argparse
import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import runs
from runs import Json

PAPER = ["--set", "attention.predictor.loss=cosine"]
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

    def start(self, run: Path, seed: int, *flags: str) -> Path:
        """The dense steps that the arms share. Stage 1 may end by itself between them and half way."""
        shared, steps = self.arguments.shared_steps, self.arguments.steps
        settings = {
            "attention.min_dense_steps": shared,
            "attention.max_dense_steps": steps // 2,
            "train.decay_steps": steps,
        }
        bounds = (f"--set={key}={value}" for key, value in settings.items())
        return self.train(run, shared, *self.flags, *flags, "--seed", seed, *bounds)

    def arm(self, start: Path, name: str, *flags: object) -> Path:
        return self.train(branch(start, name), self.arguments.steps, *flags)

    def catch_up(self, sparse: Path, dense: Path) -> float | None:
        """Trains a copy on, at the last learning rate, until it has dense's loss or has used dense's time."""
        run, goal, steps = sparse, runs.final_loss(dense), self.arguments.steps
        limit = runs.dense_seconds(dense, self.arguments.shared_steps)
        while runs.seconds_to(goal, run) is None and runs.seconds(run) < limit:
            run, steps = branch(sparse, "sparse-longer"), steps + max(1, self.arguments.steps // 10)
            if steps > runs.metrics(run)[-1]["step"]:
                self.train(run, steps)
        return runs.seconds_to(goal, run)

    def row(self, run: Path, seed: int, dense: Path) -> Json:
        loss = runs.final_loss(run)
        row = {"seed": seed, "arm": run.name, "switch": runs.switch(run), "density": runs.sparse_density(run)}
        row |= {"held_out_loss": loss, "over_dense": loss / runs.final_loss(dense) - 1}
        if self.timed:
            shared = self.arguments.shared_steps
            row["seconds"] = runs.dense_seconds(run, shared) if run == dense else runs.seconds(run)
            if run.name == "sparse":
                row["seconds_to_dense_loss"] = self.catch_up(run, dense)
        if run.name in ("sparse", "paper") or self.arguments.samples:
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
        with ThreadPoolExecutor(len(others) + 3) as pool:
            paper = None
            if "paper" in others and seed == self.arguments.seeds[0]:
                paper = pool.submit(self.start, folder / "start-paper", seed, *PAPER)
            start = self.start(folder / "start", seed)
            dense = pool.submit(self.arm, start, "dense", "--attention", "dense")
            sparse = branch(start, "sparse")
            training = pool.submit(self.train, sparse, self.arguments.steps)
            # The baselines leave stage 1 when the sparse arm does.
            while wait([training], timeout=2).not_done and not (self.arguments.jobs > 1 and runs.switch(sparse)):
                pass
            if training.done():
                training.result()
            later, then = [], ("--dense-steps", runs.switch(sparse))
            if "window" in others:
                window = "--attention", "window", "--density", self.arguments.window_density
                later.append(pool.submit(self.arm, start, "window", *then, *window))
            if paper:
                later.append(pool.submit(self.arm, paper.result(), "paper", *then))
            rows = [self.row(run, seed, dense.result()) for run in (training.result(), dense.result())]
            rows += [self.row(arm.result(), seed, dense.result()) for arm in later]
        self.dsv("report", dense.result(), sparse, *(arm.result() for arm in later), "--out", folder / "report.html")
        return rows


def branch(start: Path, name: str) -> Path:
    run = start.with_name(name)
    if not run.exists():
        shutil.copytree(start, run.with_suffix(".copying"), dirs_exist_ok=True).rename(run)
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--dsv", default="dsv", help="the program to run")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--shared-steps", type=int, default=800, help="dense steps before the arms part")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--baselines", nargs="*", choices=["window", "paper"], default=["window", "paper"])
    parser.add_argument("--window-density", type=float, default=9 / 64, help="at least the sparse arm's density")
    parser.add_argument("--samples", type=int, default=0, help="videos for each Fréchet distance")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once; with several, no time is reported")
    arguments, flags = parser.parse_known_args()
    if not 0 < arguments.shared_steps <= arguments.steps // 2:
        parser.error("--shared-steps must be from 1 to half of --steps")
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
