"""Reads and copies the folders of the study's runs."""

import json
import math
import shutil
import statistics
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def metrics(run: Path) -> list[Json]:
    """The whole lines, since the run may be writing one."""
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().split("\n")[:-1]]


def checkpoints(run: Path) -> dict[int, Path]:
    return {int(file.stem.removeprefix("step-")): file for file in run.glob("checkpoints/step-*.safetensors")}


def saved_step(run: Path) -> int:
    return max(checkpoints(run), default=0)


def branch(run: Path, name: str, last_step: int | None = None) -> Path:
    """A copy beside `run`, made once. It resumes from the newest checkpoint up to `last_step`, or from step 0."""
    copy = run.with_name(name)
    if not copy.exists():
        partial = copy.with_suffix(".copying")
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(run, partial, ignore=shutil.ignore_patterns(".*", "step-*.safetensors"))
        saved = {step: file for step, file in checkpoints(run).items() if last_step is None or step <= last_step}
        if saved:
            shutil.copy(saved[max(saved)], partial / "checkpoints")
        partial.rename(copy)
    return copy


def held_out_losses(run: Path) -> dict[int, float]:
    return {step["step"]: step["held_out_loss"] for step in metrics(run) if "held_out_loss" in step}


def final_loss(run: Path) -> float:
    return float(metrics(run)[-1]["held_out_loss"])


def switch(run: Path) -> int | None:
    """The last step of stage 1, if stage 2 followed."""
    return next((step["step"] - 1 for step in metrics(run) if step["stage"] == 2), None)


def sparse_density(run: Path) -> float:
    """Over all blocks and all of stage 2, with the ramp and the tail."""
    return statistics.fmean([step["density"] for step in metrics(run) if step["stage"] == 2] or [1.0])


def seconds(run: Path) -> float:
    return math.fsum(step["seconds"] for step in metrics(run))


def seconds_to(loss: float, run: Path) -> float | None:
    """The training time up to the first held-out loss that is as low."""
    total = 0.0
    for step in metrics(run):
        total += step["seconds"]
        if step.get("held_out_loss", math.inf) <= loss:
            return total
    return None
