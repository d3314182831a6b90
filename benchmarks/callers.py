"""Callers who each ask again as soon as they are answered. Each function returns rows a second."""

import asyncio
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np


def looping(infer, batches, seconds):
    start, rows = time.perf_counter(), 0
    for batch in itertools.cycle(batches):
        infer(batch)
        rows += len(next(iter(batch.values())))
        if (elapsed := time.perf_counter() - start) > seconds:
            return rows / elapsed
    raise ValueError("There are no batches.")


def _turns(requests, caller, end):
    for number in itertools.count(caller * 37):
        if time.perf_counter() > end:
            return
        yield requests[number % len(requests)]


def threads(infer, requests, count, seconds):
    start = time.perf_counter() + 0.05  # once all threads are there

    def call(caller):
        time.sleep(max(0, start - time.perf_counter()))
        return sum(infer(each) is not None for each in _turns(requests, caller, start + seconds))

    with ThreadPoolExecutor(count) as pool:
        return sum(pool.map(call, range(count))) / (time.perf_counter() - start)


def only_waiting(count, seconds, batch_seconds=0.0004):
    """The limit of any server for threads: its batches only sleep, and it copies nothing."""
    waiting = SimpleQueue()

    def serve():
        while first := waiting.get():
            group = [first, *(waiting.get() for _ in range(waiting.qsize()))]
            time.sleep(batch_seconds)
            for latch in group:
                latch.release()

    def infer(_):
        (latch := threading.Lock()).acquire()
        waiting.put(latch)
        return latch.acquire()

    threading.Thread(target=serve).start()
    try:
        return threads(infer, [None], count, seconds)
    finally:
        waiting.put(None)


async def _tasks(ainfer, requests, count, seconds):
    start = time.perf_counter()

    async def call(caller):
        answered = 0
        for request in _turns(requests, caller, start + seconds):
            await ainfer(request)
            answered += 1
        return answered

    return sum(await asyncio.gather(*map(call, range(count)))) / (time.perf_counter() - start)


def tasks(ainfer, requests, count, seconds):
    return asyncio.run(_tasks(ainfer, requests, count, seconds))


def batched(infer, most, requests, count, seconds):
    """The batcher that one writes in fifteen lines. It checks nothing, and blocks its loop."""

    async def serve(queue):
        while True:
            group = [await queue.get()]
            while len(group) < most and not queue.empty():
                group.append(queue.get_nowait())
            outputs = infer({k: np.concatenate([r[k] for r, _ in group]) for k in group[0][0]})
            for row, (_, future) in enumerate(group):
                future.set_result({name: array[row : row + 1] for name, array in outputs.items()})

    async def run():
        async def ainfer(request):
            queue.put_nowait((request, future := asyncio.get_running_loop().create_future()))
            return await future

        server = asyncio.create_task(serve(queue := asyncio.Queue()))
        try:
            return await _tasks(ainfer, requests, count, seconds)
        finally:
            server.cancel()

    return asyncio.run(run())


def padded(requests, length):
    def longer(array):
        return np.pad(array, ((0, 0), (0, length - array.shape[1])))

    return {name: np.concatenate([longer(each[name]) for each in requests]) for name in requests[0]}
