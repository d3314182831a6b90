"""From nothing to a first inference of ResNet-50, in new processes that have started CUDA.

A first start has to build; a restart finds what the first one saved. Every contender gets the
same FP16 graph, since the peers can't make one, and has imported its libraries before the clock.
The CUDA driver has a cache of its own for compiled code. Each contender starts once with an empty
one, as in a new container, and once with what that start has left in it.
"""

import argparse
import contextlib
import itertools
import json
import mmap
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.measure import report, summary

BATCH = 32
LIMIT, LIMIT_RUN = "bare load with a runtime cache", "bare load and inference"


def ours(model, folder, images):
    import engine_cache.runtime.session  # noqa: F401
    from engine_cache import BuildParams, EngineCache

    yield
    session = EngineCache(folder, backend="rtx").get(model, BuildParams(batch=BATCH)).load()
    session.infer(images)
    yield


def saved_plan(folder, build):
    path = folder / "model.plan"
    if not path.exists():
        aside = path.with_suffix(f".{os.getpid()}")
        aside.write_bytes(build())
        aside.replace(path)
    return path.read_bytes()


def script(model, folder, images):
    from benchmarks import bare

    yield
    loaded = bare.Bare(saved_plan(folder, lambda: bare.build(model, BATCH)))
    loaded.bind(images)
    loaded.infer(images, np.empty(loaded.output_shape, np.float32))
    yield


def nvidias_provider(model, folder, images):
    from benchmarks import provider

    provider.devices()
    yield
    own = folder / str(os.getppid())  # it takes no lock, so workers can't share a folder
    session = provider.open_session(model, own, {"input": [images.shape] * 3})
    session.run(None, {"input": images})
    yield


def in_huge_pages(path):
    pages = mmap.mmap(-1, path.stat().st_size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    with path.open("rb") as file:
        file.readinto(pages)
    return memoryview(pages)


def limit(model, folder, images, run=False):
    from benchmarks import bare

    plan, kernels = next(folder.rglob("engine.plan")), next(folder.rglob("runtime.cache"))
    yield
    loaded = bare.Bare(in_huge_pages(plan), kernels.read_bytes())
    if run:
        loaded.bind(images)
        loaded.infer(images, np.empty(loaded.output_shape, np.float32))
    yield


CONTENDERS = {"engine_cache": ours, "provider": nvidias_provider, "script": script}
LIMITS = {LIMIT: limit, LIMIT_RUN: lambda *arguments: limit(*arguments, run=True)}


def worker():
    """Fork a child for each order. The imports are then paid once, and CUDA is new each time."""
    from benchmarks import bare  # noqa: F401
    from engine_cache.runtime.cuda import use_gpu

    images = np.random.default_rng(0).standard_normal((BATCH, 3, 224, 224), np.float32)
    while order := sys.stdin.readline():
        if os.fork():
            assert os.wait()[1] == 0
            print("@closed", flush=True)
            continue
        name, model, folder, os.environ["CUDA_CACHE_PATH"] = json.loads(order)
        use_gpu(0)
        steps = (CONTENDERS | LIMITS)[name](Path(model), Path(folder), images)
        next(steps)
        print("@ready", flush=True)
        sys.stdin.readline()
        start = time.perf_counter()
        next(steps)
        print(f"@{time.perf_counter() - start}", flush=True)
        sys.stdin.readline()
        steps.close()
        return  # an orderly end, at which the provider writes its kernels


def slowest(workers, *order):
    def ask(line):
        for process in workers:
            print(line, file=process.stdin, flush=True)
        return [next(text[1:] for text in p.stdout if text.startswith("@")) for p in workers]

    ask(json.dumps(order, default=str))
    seconds = max(map(float, ask("go")))
    ask("close")
    print(f"{order[0]}: {seconds:.3f} s", file=sys.stderr, flush=True)
    return seconds


def measure(model, count, rounds):
    command = [sys.executable, "-m", "benchmarks.start", "--worker"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen(command, **pipes) for _ in range(count)]
    times = defaultdict(lambda: defaultdict(list))
    for _, name in itertools.product(range(rounds), CONTENDERS):
        with tempfile.TemporaryDirectory() as folder:
            cold, warm, driver = (Path(folder, each) for each in ("cold", "warm", "driver"))
            for phase, own in (("first start, empty driver cache", cold), ("first start", warm)):
                own.mkdir()
                times[phase][name].append(slowest(workers, name, model, own, driver))
            # The restarts that take milliseconds are cheap to repeat, and the most noisy.
            repeats = 2 if count == 1 and name != "script" else 1
            for each in [name, *(LIMITS if name == "engine_cache" else ())] * repeats:
                times["restart"][each].append(slowest(workers, each, model, warm, driver))
    for process in workers:
        process.communicate()
    return {
        f"{phase}, {count} worker{'s' * (count > 1)}, s": {k: summary(v) for k, v in found.items()}
        for phase, found in times.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return worker()
    from benchmarks import models
    from engine_cache import BuildParams, EngineCache

    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "fp16.onnx")
        source = models.resnet(50, trained=False)
        EngineCache(folder).save_onnx(source, BuildParams(precision="fp16"), model)
        for count in arguments.workers:
            report(f"start_{count}", measure(model, count, arguments.rounds))
    return None


if __name__ == "__main__":
    main()
