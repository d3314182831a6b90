"""A server under random shapes, cancellations, bad requests and swaps, with every answer checked.

In a container the driver may not say what memory this process uses. The whole GPU's is then
measured, and nothing else may use it meanwhile.
"""

import argparse
import asyncio
import faulthandler
import os
import random
import subprocess
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime

from benchmarks import exported
from benchmarks.measure import add_after, report, wait_until_exists
from benchmarks.traffic import PAD, TOKENS, sentence
from engine_cache import BuildParams, EngineCache, InputError
from engine_cache.runtime import cuda

TOLERANCE = 0.02
TASKS, THREADS, SWAPS = 48, 4, 11
BAD = (
    sentence(300),
    {"ids": sentence(9)["ids"]},
    {"ids": sentence(9)["ids"], "mask": sentence(11)["mask"]},
    {name: array.astype(np.int32) for name, array in sentence(9).items()},
)


def cases(model, count=400):
    """Return requests with onnxruntime's answers, which are too far apart to be mixed up."""
    rng, reference = random.Random(0), onnxruntime.InferenceSession(model)
    requests = [sentence(rng.randint(4, 160), n, rng.choice([1, 1, 1, 2, 5])) for n in range(count)]
    answers = [reference.run(None, request)[0] for request in requests]
    rows = np.concatenate(answers)
    nearest = min(np.partition(np.linalg.norm(rows - row, axis=1), 1)[1] for row in rows)
    assert nearest > 2 * TOLERANCE * np.linalg.norm(rows, axis=1).max()
    return list(zip(requests, answers, strict=True))


class Callers:
    def __init__(self, server, known):
        self.server, self.known, self.stop = server, known, threading.Event()

    def turns(self, seed):
        rng = random.Random(seed)
        while not self.stop.is_set():
            yield rng, *((rng.choice(BAD), None) if rng.random() < 0.02 else rng.choice(self.known))

    def in_thread(self, seed):
        seen = Counter()
        for rng, request, wanted in self.turns(seed):
            try:
                seen[judge(self.server.infer(request), wanted)] += 1
            except InputError:
                seen["refused" if wanted is None else "wrong"] += 1
            time.sleep(rng.random() * 0.05)
        return seen

    async def in_task(self, seed):
        seen = Counter()
        for rng, request, wanted in self.turns(seed):
            try:
                async with asyncio.timeout(rng.random() * 0.002 if rng.random() < 0.05 else None):
                    seen[judge(await self.server.ainfer(request), wanted)] += 1
            except TimeoutError:
                seen["cancelled"] += 1
            except InputError:
                seen["refused" if wanted is None else "wrong"] += 1
        return seen

    async def in_tasks(self):
        return sum(await asyncio.gather(*map(self.in_task, range(TASKS))), Counter())


def judge(outputs, wanted):
    if wanted is None or outputs["vector"].shape != wanted.shape:
        return "wrong"
    off = np.linalg.norm(outputs["vector"] - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    return "right" if off.max() < TOLERANCE else "wrong"


def own_mib():
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = (line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    return next((int(used) for pid, used in rows if int(pid) == os.getpid()), None)


def used_mib():
    if own := own_mib():
        return own
    with cuda.get_gpu(0):
        free, total = cuda.free_and_total()
    return (total - free) // 2**20


def count_contexts(server):
    return sum(len(session._lanes.ready) for session in server._dispatcher._sessions)


def soak(engines, known, seconds):
    after_swaps, before_swaps, contexts = [], [], []
    with engines[0].serve(pad=PAD) as server, ThreadPoolExecutor(THREADS + 1) as pool:
        callers, start = Callers(server, known), time.monotonic()
        running = [pool.submit(callers.in_thread, -1 - seed) for seed in range(THREADS)]
        running.append(pool.submit(asyncio.run, callers.in_tasks()))
        try:
            for number in range(1, SWAPS + 2):
                time.sleep(max(0, start + number * seconds / (SWAPS + 1) - time.monotonic()))
                before_swaps.append(used_mib())
                contexts.append(count_contexts(server))
                if number <= SWAPS:
                    server.swap(engines[number % len(engines)])
                    after_swaps.append(used_mib())
        finally:
            callers.stop.set()
        seen = sum((each.result() for each in running), Counter(wrong=0))
        stats = server.stats()
    return {
        "seconds": time.monotonic() - start,
        "answers": {"wrong": 0, **seen},
        "not joined": stats.not_joined,
        "mean batch": stats.requests / sum(stats.batch_sizes.values()),
        "memory is of": "this process" if own_mib() else "the whole GPU",
        "GPU MiB before each swap": before_swaps,
        "shapes with a context before each swap": contexts,
        "GPU MiB after each swap": after_swaps,
        "GPU MiB after closing": used_mib(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    add_after(parser)
    arguments, model = parser.parse_args(), exported.encoder()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        cache = EngineCache(folder, backend="rtx")
        params = [BuildParams(precision=each, shapes=TOKENS) for each in ("fp16", "fp32")]
        building = [pool.submit(cache.get, model, each) for each in params]
        known, engines = cases(model), [each.result() for each in building]
        wait_until_exists(arguments.after)
        faulthandler.enable()
        faulthandler.dump_traceback_later(arguments.seconds + 30)  # shows where it hangs
        report("soak", results := soak(engines, known, arguments.seconds))
    if results["answers"]["wrong"]:
        raise SystemExit("Some answers were wrong.")
    used = results["GPU MiB before each swap"]
    if max(used[-4:]) > 1.05 * max(used[:-4]):
        raise SystemExit("The GPU memory grew.")
    if results["not joined"]:
        raise SystemExit(results["not joined"])


if __name__ == "__main__":
    main()
