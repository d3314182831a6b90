"""Timing and reporting that all benchmarks share."""

import argparse
import functools
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

_PACKAGES = (
    "tensorrt-rtx",
    "tensorrt",
    "onnxruntime",
    "polygraphy",
    "torch",
    "numpy",
    "ml-dtypes",
)


def summary(samples: Sequence[float]) -> dict[str, float]:
    """The median of some measurements, and their range."""
    return {
        "median": statistics.median(samples),
        "low": min(samples),
        "high": max(samples),
        "runs": len(samples),
    }


def side_by_side(
    work: Mapping[str, Callable[[], object]], rounds: int = 7, calls: int = 1
) -> dict[str, dict[str, float]]:
    """Seconds per call of each function. They take turns, so that drift hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds):
        for name, function in work.items():
            start = time.perf_counter()
            for _ in range(calls):
                function()
            seconds[name].append((time.perf_counter() - start) / calls)
    return {name: summary(samples) for name, samples in seconds.items()}


def add_after(parser: argparse.ArgumentParser) -> None:
    """With this flag, several benchmarks can prepare side by side and then be timed in turn."""
    parser.add_argument("--after", type=Path, help="once prepared, wait for this file to exist")


def wait_until_exists(after: Path | None) -> None:
    print(f"Prepared at {time.strftime('%X')}", flush=True)
    while after and not after.exists():
        time.sleep(0.1)


def in_checkout(checkout: Path, program: str, *arguments: Any) -> bytes:
    """Run a program on a checkout's release, and return its output. argv[1] is a JSON list."""
    paths = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-P", "-c", program, json.dumps(arguments, default=str)]
    return subprocess.check_output(command, env={**os.environ, "PYTHONPATH": paths})


@functools.cache
def machine() -> dict[str, Any]:
    cpu = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
    found = {"cpu": cpu[0].partition(": ")[2] if cpu else platform.machine()}
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        found["gpu"] = subprocess.check_output(query, text=True).splitlines()[0]
    installed = {dist.name.replace("_", "-"): dist.version for dist in metadata.distributions()}
    versions = {name: installed[name] for name in _PACKAGES if name in installed}
    return {**found, "cores": os.cpu_count(), "python": platform.python_version(), **versions}


def results_folder() -> Path:
    return Path(os.environ.get("ENGINE_CACHE_BENCHMARK_OUT", Path(__file__).parent / "results"))


def save(name: str, results: Mapping[str, Any]) -> Any:
    """Write results with the machine to $ENGINE_CACHE_BENCHMARK_OUT/NAME.json. Returns them."""
    folder = results_folder()
    folder.mkdir(parents=True, exist_ok=True)
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.7g}"))
    document = {"machine": machine(), "results": rounded}
    (folder / f"{name}.json").write_text(json.dumps(document, indent=1) + "\n")
    return rounded


def report(name: str, results: Mapping[str, Any]) -> None:
    """Save results, and print them."""
    for measure, value in save(name, results).items():
        print(f"{name}: {measure}: {json.dumps(value)}", flush=True)
