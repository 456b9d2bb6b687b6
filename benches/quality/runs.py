"""Reads the figures of the study from a run's folder."""

import json
import math
import statistics
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def metrics(run: Path) -> list[Json]:
    """The whole lines, since the run may be writing one."""
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().split("\n")[:-1]]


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


def dense_seconds(run: Path, shared: int) -> float:
    """The `shared` steps trained predictors, which a dense run would not pay for, so they count as its own do."""
    own = [step["seconds"] for step in metrics(run)[shared:]]
    return float(shared * statistics.median(own) + math.fsum(own))


def seconds_to(loss: float, run: Path) -> float | None:
    """The training time up to the first held-out loss that is as low."""
    total = 0.0
    for step in metrics(run):
        total += step["seconds"]
        if step.get("held_out_loss", math.inf) <= loss:
            return total
    return None
