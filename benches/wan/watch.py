"""Runs a process, and measures it from outside: by the wall clock, and by the memory of the whole card."""

import ctypes
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

GIB = 2**30
POLL_SECONDS = 0.01
PEERS = Path(__file__).resolve().parents[1] / "peers"


@dataclass
class Run:
    seconds: float
    # Standard output and standard error.
    log: str
    # For each poll, the GiB that the card held beyond what it did at the start, and the lines of `progress`.
    polls: list[tuple[float, int]]

    def peak(self) -> float:
        return max(gib for gib, _ in self.polls)


class Card:
    """The first GPU, through its driver. For the device `cpu` it holds nothing."""

    def __init__(self, device: str) -> None:
        self.driver = ctypes.CDLL("libcuda.so.1") if device == "cuda" else None
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, name: str, *arguments: object) -> None:
        if self.driver and (status := getattr(self.driver, name)(*arguments)):
            sys.exit(f"{name} failed with CUDA's error {status}")

    def free(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def leave(self, gib: float) -> None:
        """Takes all but `gib`, so that other processes find a card of that size."""
        if (surplus := self.free() - int(gib * GIB)) > 0:
            self.call("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(surplus))

    def run(self, command: list[object], progress: Path | None = None) -> Run | None:
        """Passes the process's output on to standard error. `None` if it fails."""
        free, start = self.free(), time.perf_counter()
        polls: list[tuple[float, int]] = []
        with tempfile.TemporaryFile("w+") as output, subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as process:
            while not polls or process.poll() is None:
                lines = progress.read_bytes().count(b"\n") if progress and progress.exists() else 0
                polls.append(((free - self.free()) / GIB, lines))
                time.sleep(POLL_SECONDS)
            seconds = time.perf_counter() - start
            output.seek(0)
            log = output.read()
        print(log, end="", file=sys.stderr, flush=True)
        return Run(seconds, log, polls) if process.returncode == 0 else None


def print_row(*cells: str | float) -> None:
    print("|", " | ".join(cell if isinstance(cell, str) else f"{cell:.2f}" for cell in cells), "|", flush=True)


def print_head(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")
