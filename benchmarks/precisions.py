"""Every precision on the GPU: throughput, latency and accuracy on held-out data, side by side.

    python -m benchmarks.precisions [--quick] [NETWORK ...]

YOLOv4 has seeded weights, and needs its cfg under $ENGINE_CACHE_TEST_DATA. Engines are built and
scored in parallel, and then timed one at a time, taking turns.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import models
from benchmarks.accuracy import agreement, cosines, in_batches, predict, relative_error
from benchmarks.darknet_weights import write_weights
from benchmarks.measure import add_after, report, wait_until_exists
from engine_cache import BuildParams, Calibration, Darknet, EngineCache, EngineCacheError
from engine_cache.request.benchmarking import summarize
from engine_cache.spec.precisions import QUANTIZED

PRECISIONS = ("fp32", "fp16", "bf16", "fp8", "int8")
NETWORKS = ("resnet50", "minilm", "yolov4")


@dataclass(frozen=True)
class Network:
    model: Path | Darknet
    batch: int
    calibration: Path
    evaluation: Path
    folder: Path

    def feeds(self) -> dict[str, np.ndarray]:
        with np.load(self.evaluation) as stored:
            return dict(stored)

    def engine(self, precision: str):
        shapes = {name: (self.batch, *array.shape[1:]) for name, array in self.feeds().items()}
        calibration = Calibration(self.calibration) if precision in QUANTIZED else None
        params = BuildParams(precision=precision, shapes=shapes, calibration=calibration)
        return EngineCache(self.folder, max_builds=16).get(self.model, params)


def prepare(name: str, work: Path, quick: bool) -> Network:
    if name == "resnet50":
        model, batch = models.resnet(50), 32
        splits = [{"input": models.photos(*part)} for part in _parts(64, 256, batch, quick)]
    elif name == "minilm":
        model, batch = models.minilm(), 64
        splits = [models.sentences(*part) for part in _parts(128, 192, batch, quick)]
    else:
        cfg, batch = Path(os.environ["ENGINE_CACHE_TEST_DATA"], "darknet/cfg/yolov4.cfg"), 4
        weights = write_weights(cfg, work / "yolov4.weights")
        model = Darknet(cfg, weights, input_size=(416, 416), input_name="input", raw_heads=True)
        mean, std = (np.float32(part).reshape(3, 1, 1) for part in (models.MEAN, models.STD))
        splits = [
            {"input": models.photos(*part, size=416) * std + mean}
            for part in _parts(4, 8, batch, quick)
        ]
    paths = [work / f"{name}-{split}.npz" for split in ("calibration", "held-out")]
    for path, feeds in zip(paths, splits, strict=True):
        np.savez(path, **feeds)
    return Network(model, batch, *paths, work / "cache")


def _parts(calibration: int, held_out: int, batch: int, quick: bool) -> list[tuple[str, int]]:
    return [
        ("calibration", 4 if quick else calibration),
        ("held-out", batch if quick else held_out),
    ]


def reference(network: Network) -> np.ndarray:
    """The first output of the FP32 graph, on the CPU."""
    path = network.evaluation.with_suffix(".onnx")
    shapes = {name: array.shape for name, array in network.feeds().items()}
    EngineCache(network.folder).save_onnx(network.model, BuildParams(shapes=shapes), path)
    return predict(path, network.feeds())


def build_and_run(network: Network, precision: str) -> np.ndarray | str:
    """The engine's first output, or why there is none. This also caches the engine's kernels."""
    try:
        engine = network.engine(precision)
        with engine.load() as session:
            results = [session.infer(feeds) for feeds in in_batches(network.feeds(), network.batch)]
    except EngineCacheError as error:
        return " ".join(str(error).split()).rpartition("Error Code")[2].partition(" `")[0][:400]
    return np.concatenate([result[engine.outputs[0].name] for result in results])


def time_in_turns(network: Network, precisions: list[str], rounds: int) -> dict[str, dict]:
    from engine_cache.runtime.timing import time_runs

    feeds = in_batches(network.feeds(), network.batch)[0]
    engines = {precision: network.engine(precision) for precision in precisions}
    sessions = {precision: engine.load() for precision, engine in engines.items()}
    times = {precision: [] for precision in precisions}
    for _ in range(rounds):
        for precision, session in sessions.items():
            times[precision] += time_runs(session, feeds, seconds=0.15)
    for session in sessions.values():
        session.close()
    shapes = {name: array.shape for name, array in feeds.items()}
    return {
        precision: {
            **summarize(times[precision], shapes),
            "plan_bytes": engine.path.stat().st_size,
            "layers": Counter(engine.manifest.get("layers", {}).values()),
        }
        for precision, engine in engines.items()
    }


def rows(name: str, network: Network, outputs: dict, expected: np.ndarray, rounds: int) -> dict:
    built = [precision for precision, output in outputs.items() if not isinstance(output, str)]
    timed, result = time_in_turns(network, built, rounds), {}
    for precision, output in outputs.items():
        row = {"not_timed": output}
        if precision in built:
            row = {**timed[precision], "error": relative_error(output, expected)}
            if name == "resnet50":
                row |= agreement(output, expected)
            elif name == "minilm":
                row |= cosines(network.feeds()["attention_mask"])(output, expected)
        result[f"{name} {precision}"] = row
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few samples, to see that it runs")
    parser.add_argument("networks", nargs="*", help=f"any of {', '.join(NETWORKS)}")
    parser.add_argument("--patience", type=float, default=900, help="seconds for all the builds")
    add_after(parser)
    options = parser.parse_args()
    if unknown := set(options.networks).difference(NETWORKS):
        parser.error(f"there is no network {unknown.pop()}")
    names = options.networks or NETWORKS[: 3 if "ENGINE_CACHE_TEST_DATA" in os.environ else 2]
    give_up = time.monotonic() + options.patience
    workers, results = len(os.sched_getaffinity(0)), {}
    with tempfile.TemporaryDirectory() as folder:
        networks, outputs, expected = {}, {}, {}
        with multiprocessing.get_context("spawn").Pool(workers) as pool:
            for name in sorted(names, reverse=True):  # the slowest builds start first
                networks[name] = network = prepare(name, Path(folder), options.quick)
                expected[name] = pool.apply_async(reference, [network])
                outputs[name] = {
                    p: pool.apply_async(build_and_run, [network, p]) for p in PRECISIONS
                }
            expected = {name: task.get() for name, task in expected.items()}
            for tasks in outputs.values():
                for precision, task in tasks.items():
                    task.wait(max(0, give_up - time.monotonic()))
                    late = f"It was not built and run within {options.patience:g} s."
                    tasks[precision] = task.get() if task.ready() else late
        wait_until_exists(options.after)
        for name in names:
            rounds = 1 if options.quick else 3
            results |= rows(name, networks[name], outputs[name], expected[name], rounds)
    report("precisions", results)


if __name__ == "__main__":
    main()
