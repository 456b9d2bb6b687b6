"""Runs the first steps of a training job, and ends it before it saves or samples."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

POLL_SECONDS = 0.05
# The first step that has its bytes and exchanges counted.
COUNTED_STEP = 7


def first_steps(dsv: str, count: int, settings: list[str], flags: list[str]) -> list[dict[str, Any]]:
    """The metrics of `count` steps. A `--set` among the `flags` overrides the `settings`."""
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "run/metrics.jsonl")
        command = [dsv, "train", "--out", str(metrics.parent), "--steps", str(count + 1)]
        command += [f"--set={setting}" for setting in ["sample.at_start=false", "attention.guard.every=0", *settings]]
        with subprocess.Popen(command + flags, stdout=sys.stderr, start_new_session=True) as process:
            try:
                while not (metrics.exists() and metrics.read_text().count("\n") >= count):
                    if process.poll() is not None:
                        sys.exit(f"error: dsv train ended with status {process.returncode} before step {count}")
                    time.sleep(POLL_SECONDS)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        return [json.loads(line) for line in metrics.read_text().splitlines()[:count]]
