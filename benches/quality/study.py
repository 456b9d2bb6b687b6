"""Trains dense, sparse and windowed arms from one stage 1, and compares their quality and time.

Arguments that this script does not know go to `dsv train`. A study that was stopped goes on when it
is started again. It prints a table, and writes study.json and one report for each seed to --out.
"""

import argparse
import json
import math
import shutil
import statistics
import subprocess
import tomllib
from pathlib import Path
from typing import Any

Json = dict[str, Any]
PAPER = ["--set", "attention.predictor.loss=cosine"]
COLUMNS = {
    "seed": "",
    "arm": "",
    "density": ".3f",
    "held_out_loss": ".4f",
    "over_dense": "+.2%",
    "seconds": ".0f",
    "seconds_to_dense_loss": ".0f",
    "skill": ".3f",
    "pooled_skill": ".3f",
    "predictor_seconds": ".4f",
    "frechet_frames": ".1f",
    "frechet_changes": ".1f",
    "psnr": ".1f",
    "sampling_speedup": ".2f",
}


def metrics(run: Path) -> list[Json]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def sparse_density(run: Path) -> float:
    return statistics.fmean([step["density"] for step in metrics(run) if step["stage"] == 2] or [1.0])


def window_density(sparse: Path) -> float:
    """That of the sparse arm, rounded up to whole tiles so that the baseline never has fewer keys."""
    if not (sparse / "keys.json").exists():
        return sparse_density(sparse)
    unit = tomllib.loads((sparse / "run.toml").read_text())["attention"]["unit"]
    tokens = len(json.loads((sparse / "keys.json").read_text())["order"])
    units = math.ceil(tokens / {"key": 1, "tile64": 64, "tile128": 128}[unit])
    return math.ceil(sparse_density(sparse) * units) / units


def seconds_to(loss: float, steps: list[Json]) -> float | None:
    """The training time up to the first held-out loss that is as low."""
    seconds = 0.0
    for step in steps:
        seconds += step["seconds"]
        if step.get("held_out_loss", float("inf")) <= loss:
            return seconds
    return None


class Study:
    def __init__(self, arguments: argparse.Namespace, flags: list[str]) -> None:
        self.arguments, self.flags = arguments, flags

    def dsv(self, *words: object) -> str:
        command = [self.arguments.dsv, *map(str, words)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def train(self, run: Path, steps: int, *flags: object) -> Path:
        self.dsv("train", *flags, "--out", run, "--resume", "--steps", steps, "--device", self.arguments.device)
        return run

    def stage_1(self, run: Path, seed: int, *flags: str) -> Path:
        dense, decay = self.arguments.dense_steps, f"train.decay_steps={self.arguments.steps}"
        return self.train(run, dense, *self.flags, *flags, "--seed", seed, "--dense-steps", dense, "--set", decay)

    def arm(self, start: Path, name: str, *flags: object) -> Path:
        run = start.with_name(name)
        if not run.exists():
            shutil.copytree(start, run.with_suffix(".copying"), dirs_exist_ok=True).rename(run)
        return self.train(run, self.arguments.steps, *flags)

    def row(self, run: Path, seed: int, dense: Path | None) -> Json:
        """Without a `dense` run to compare with, only the predictors are of interest."""
        count = self.arguments.samples if dense else 0
        found = json.loads(self.dsv("eval", run, "--json", "--samples", count, "--device", self.arguments.device))
        steps = metrics(run)
        row = {"seed": seed, "arm": run.name, "skill": found["skill"], "pooled_skill": found["pooled_skill"]}
        if dense is None:
            costs = [step["parts"]["predictor"] for step in steps if "parts" in step]
            return row | {"predictor_seconds": statistics.fmean(costs) if costs else None}
        loss, goal = found["held_out_loss"], metrics(dense)[-1]["held_out_loss"]
        row |= {"density": sparse_density(run), "held_out_loss": loss, "over_dense": loss / goal - 1}
        row |= {"seconds": sum(step["seconds"] for step in steps), "seconds_to_dense_loss": seconds_to(goal, steps)}
        if samples := found["samples"]:
            row |= {name: samples["own"][name] for name in ("frechet_frames", "frechet_changes")}
            if samples["dense"]:
                speedup = samples["dense"]["seconds"] / samples["own"]["seconds"]
                row |= {"psnr": samples["psnr"], "sampling_speedup": speedup, "dense_samples": samples["dense"]}
        return row

    def of_seed(self, seed: int) -> list[Json]:
        folder = self.arguments.out / f"seed-{seed}"
        start = self.stage_1(folder / "stage-1", seed)
        dense = self.arm(start, "dense", "--attention", "dense")
        sparse = self.arm(start, "sparse")
        window = self.arm(start, "window", "--attention", "window", "--density", window_density(sparse))
        self.dsv("report", dense, sparse, window, "--out", folder / "report.html")
        rows = [self.row(run, seed, dense) for run in (dense, sparse, window)] + [self.row(start, seed, None)]
        if seed == self.arguments.seeds[0]:
            rows.append(self.row(self.stage_1(folder / "stage-1-paper", seed, *PAPER), seed, None))
        return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--dsv", default="dsv", help="the program to run")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--dense-steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--samples", type=int, default=24, help="videos for each Fréchet distance; 0 for none")
    arguments, flags = parser.parse_known_args()
    if not 0 < arguments.dense_steps < arguments.steps:
        parser.error("both stages need a step: --dense-steps must lie between 0 and --steps")
    study, rows = Study(arguments, flags), []
    try:
        for seed in arguments.seeds:
            rows += study.of_seed(seed)
            (arguments.out / "study.json").write_text(json.dumps({"version": 1, "rows": rows}, indent=1))
    except (subprocess.CalledProcessError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for row in rows:
        cells = ("" if row.get(name) is None else format(row[name], form) for name, form in COLUMNS.items())
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
