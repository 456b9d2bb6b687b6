"""Reads and copies the folders of the study's runs."""

import json
import math
import shutil
import statistics
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def metrics(run: Path) -> list[Json]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def saved_step(run: Path) -> int:
    files = run.glob("checkpoints/step-*.safetensors")
    return max((int(file.stem.removeprefix("step-")) for file in files), default=0)


def branch(run: Path, name: str) -> Path:
    """A copy beside `run`, made once."""
    copy = run.with_name(name)
    if not copy.exists():
        partial = copy.with_suffix(".copying")
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(run, partial, ignore=shutil.ignore_patterns(".*"))
        partial.rename(copy)
    return copy


def held_out_losses(run: Path) -> dict[int, float]:
    return {step["step"]: step["held_out_loss"] for step in metrics(run) if "held_out_loss" in step}


def final_loss(run: Path) -> float:
    return float(metrics(run)[-1]["held_out_loss"])


def sparse_share(run: Path) -> float:
    """The share of steps on which any block ran sparse."""
    return statistics.fmean(step["sparse_blocks"] > 0 for step in metrics(run))


def density(run: Path) -> float:
    """Over all blocks and all steps."""
    return statistics.fmean(step["density"] for step in metrics(run))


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
