"""Changing shapes, concurrent callers and restarts, beside NVIDIA's provider and torch.compile.

The models are an encoder of MiniLM's size and ResNet-50, in FP16 with seeded weights.
"""

import argparse
import asyncio
import contextlib
import itertools
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import callers, exported, models, provider
from benchmarks.measure import add_after, report, side_by_side, summary, wait_until_exists
from engine_cache import BuildParams, EngineCache

LENGTHS = range(8, 129)
TOKENS = dict.fromkeys(("ids", "mask"), ((1, 4), (8, 64), (64, 256)))
IMAGES = {"input": ((1, 3, 224, 224), (8, 3, 224, 224), (32, 3, 224, 224))}
ONE_IMAGE = {"input": ((1, 3, 224, 224),) * 3}
PAD = {"ids": 0, "mask": 0}
SHAPES = {"encoder": TOKENS, "ResNet-50": IMAGES, "ResNet-50 for batch 1": ONE_IMAGE}


def sentence(length, seed=0, rows=1):
    ids = np.random.default_rng([seed, length]).integers(1000, 30000, (rows, length))
    return {"ids": ids, "mask": np.ones_like(ids)}


def sentences(count, seed=0):
    lengths = np.random.default_rng(seed).choice(LENGTHS, count)
    return [sentence(int(length), index) for index, length in enumerate(lengths)]


def first_request(name):
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    return sentence(64) if name == "encoder" else {"input": image}


def ours(folder, name, cache_name="cache"):
    cache = EngineCache(folder / cache_name, backend="rtx")
    return cache.get(folder / f"{name}.onnx", BuildParams(shapes=SHAPES[name]))


def theirs(folder, name):
    return provider.open_session(folder / f"{name}.onnx", folder / name, SHAPES[name])


def prepare(folder, name):
    """Both contenders get the same FP16 graph, since the provider can't make one."""
    source = exported.encoder() if name == "encoder" else models.resnet(50, trained=False)
    params = BuildParams(precision="fp16", shapes=SHAPES[name])
    EngineCache(folder / "cache").save_onnx(source, params, folder / f"{name}.onnx")
    return ours(folder, name)


def prepare_provider(folder, name):
    session = theirs(folder, name)
    for request in [first_request(name), *(sentences(1500) if name == "encoder" else [])]:
        session.run(None, request)


def apart(call):
    """Make a call in a process that ends in order, and so saves what it has compiled."""
    subprocess.run([sys.executable, "-c", f"from benchmarks.traffic import *; {call}"], check=True)


def compiled_encoder(lengths):
    import torch

    model = exported.encoder_module().half().cuda()
    fast = torch.compile(model, mode="reduce-overhead", dynamic=True)

    def run(request):
        with torch.inference_mode():
            tensors = (torch.from_numpy(array).cuda() for array in request.values())
            return fast(*tensors)[0].float().cpu().numpy()

    for length in [*lengths] * 3:
        run(sentence(length))
    return run


def milliseconds(work, calls=200):
    return {
        name: {key: value if key == "runs" else 1e3 * value for key, value in seconds.items()}
        for name, seconds in side_by_side(work, rounds=5, calls=calls).items()
    }


def taking_turns(function, requests):
    turns = itertools.cycle(requests)
    return lambda: function(next(turns))


def warm_up(session, requests, seconds=120):
    end = time.monotonic() + seconds
    shapes = {tuple(array.shape for array in request.values()) for request in requests}
    while not all(map(session._is_prompt, shapes)) and time.monotonic() < end:
        for request in requests:
            session.infer(request)
            time.sleep(0.001)
    if cold := [each for each in shapes if not session._is_prompt(each)]:
        lanes = session._lanes
        print(f"{len(cold)} are cold. {len(lanes.ready)} of {lanes._fitting.contexts} contexts.")
    return seconds - (end - time.monotonic())


def changing_lengths(fixed, varied, peers):
    mixed, one = sentences(1000), [sentence(64)]
    work = {
        "engine_cache, one length": taking_turns(fixed.infer, one),
        "engine_cache, any length": taking_turns(varied.infer, mixed),
        "engine_cache, one length after any": taking_turns(varied.infer, one),
    }
    for name, (peer, steady_peer) in peers.items():
        for request in mixed[:20]:
            (wanted,) = varied.infer(request).values()
            assert np.linalg.norm(peer(request) - wanted) < 0.03 * np.linalg.norm(wanted)
        work[f"{name}, one length"] = taking_turns(steady_peer, one)
        work[f"{name}, any length"] = taking_turns(peer, mixed)
    return milliseconds(work, calls=150)


def lone_request(session, server, request):
    async def awaited():
        for _ in range(200):
            await server.ainfer(request)

    def blocking(function):
        return lambda: [function(request) for _ in range(200)]

    with asyncio.Runner() as runner:
        work = {"session.infer": blocking(session.infer), "server.infer": blocking(server.infer)}
        work["server.ainfer"] = lambda: runner.run(awaited())
        timed = milliseconds(work, calls=1)
    return {
        name: {key: value if key == "runs" else value / 200 for key, value in each.items()}
        for name, each in timed.items()
    }


def device_tensors(engine):
    import torch

    from benchmarks.bare import Bare
    from engine_cache.runtime.cuda import use_gpu

    use_gpu(0)
    image = first_request("ResNet-50")["input"]
    tensors = [torch.from_numpy(image).cuda() for _ in range(8)]
    with engine.load() as steady, engine.load() as moving:
        bare = Bare(engine.path.read_bytes(), steady._runtime_cache(), graph=True)
        bare.bind(image)
        work = {
            "engine_cache": lambda: steady.infer(tensors[0]),
            "engine_cache, changing addresses": taking_turns(moving.infer, tensors),
            "bare CUDA graph": lambda: (bare.launch(), bare.wait()),
        }
        milliseconds(work, calls=10)
        return milliseconds(work)


def kind_of_call(session, request, seen):
    """Say what a call will have to do, so that the slow ones can be explained."""
    shapes = tuple(array.shape for array in request.values())
    if (lane := session._lanes.ready.get(shapes)) is None:
        is_new = shapes not in seen
        seen.add(shapes)
        return f"{'first' if is_new else 'later'} calls at a length on the general context"
    if lane.replays(shapes):
        return "calls that replay a graph"
    return "calls that record a graph" if lane._runs else "first calls on a new context"


def restart(folder, name, contender, calls):
    """Runs in a new process, which has imported its libraries and started CUDA.

    Returns the seconds to the first result, and those of the later calls by their kind.
    """
    from engine_cache.runtime.cuda import use_gpu

    use_gpu(0)
    provider.devices()
    request, later = first_request(name), sentences(calls, seed=1)
    start = time.perf_counter()
    if contender == "engine_cache":
        session = ours(folder, name).load()
        run = session.infer
    else:
        session = theirs(folder, name)

        def run(request):
            return session.run(None, request)

    run(request)
    first, times, seen = time.perf_counter() - start, {}, set()
    for request in later:
        kinds = [kind_of_call(session, request, seen)] if contender == "engine_cache" else []
        start = time.perf_counter()
        run(request)
        seconds = time.perf_counter() - start
        for kind in ("all calls", *kinds):
            times.setdefault(kind, []).append(seconds)
    return first, times


def in_new_process(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    libraries = (
        "engine_cache.runtime.session",
        "engine_cache.cache",
        "benchmarks.bare",
        "onnxruntime",
    )
    context.set_forkserver_preload([*libraries, "benchmarks.traffic"])
    with context.Pool(1) as pool:
        return pool.apply_async(function, arguments).get(300)


def restarts(folder, name, rounds=3):
    results = {}
    for number, contender in itertools.product(range(rounds), ("engine_cache", "provider")):
        calls = 1500 if name == "encoder" and (contender == "engine_cache" or not number) else 0
        first, times = in_new_process(restart, folder, name, contender, calls)
        found = {"first result, s": first}
        for kind, seconds in times.items():
            found[kind] = len(seconds)
            found |= {f"p{p} of {kind}, ms": 1e3 * np.percentile(seconds, p) for p in (50, 99, 100)}
        for measure, value in found.items():
            results.setdefault(f"{contender}, {measure}", []).append(value)
    return {measure: summary(samples) for measure, samples in results.items()}


def concurrent(name, session, server, peer, count):
    """Return the contenders for callers who all send the same shape."""
    requests = [first_request(name)] * 8
    most = session.inputs[0].profile.max[0]
    ready_made = {key: np.concatenate([a] * min(count, most)) for key, a in requests[0].items()}
    lock = threading.Lock()

    def in_turn(request):  # onnxruntime allows a session with CUDA graphs one call at a time
        with lock:
            return peer(request)

    return {
        "server.ainfer": lambda s: callers.tasks(server.ainfer, requests, count, s),
        "server.infer": lambda s: callers.threads(server.infer, requests, count, s),
        "threads that only wait": lambda s: callers.only_waiting(count, s),
        "small batcher": lambda s: callers.batched(session.infer, most, requests, count, s),
        "session.infer": lambda s: callers.threads(session.infer, requests, count, s),
        "provider": lambda s: callers.threads(in_turn, requests, count, s),
        "ready-made": lambda s: callers.looping(session.infer, [ready_made], s),
    }


def mixed_callers(session, server):
    requests = sentences(1024)
    batches = [callers.padded(requests[start : start + 64], 128) for start in range(0, 1024, 64)]
    return {
        "server.ainfer": lambda s: callers.tasks(server.ainfer, requests, 128, s),
        "server.infer": lambda s: callers.threads(server.infer, requests, 128, s),
        "ready-made": lambda s: callers.looping(session.infer, batches, s),
    }


def rates(contenders, seconds=0.3, rounds=3):
    found = {name: [] for name in contenders}
    for _, (name, run) in itertools.product(range(rounds), contenders.items()):
        found[name].append(run(seconds))
    return {name: summary(samples) for name, samples in found.items()}


def wait_for_background_work():
    end = time.monotonic() + 60
    while time.monotonic() < end and "engine-cache-shapes" in [
        t.name for t in threading.enumerate()
    ]:
        time.sleep(0.1)


def measures(folder, stack, with_torch):
    """Prepare everything, and return the measurements that are then to be taken."""
    exported.encoder(), models.resnet(50, trained=False)
    with ThreadPoolExecutor() as pool:
        engines = dict(
            zip(SHAPES, pool.map(lambda name: prepare(folder, name), SHAPES), strict=True)
        )
    encoder, resnet = engines["encoder"], engines["ResNet-50"]
    # Other sessions' shapes must not replace those that the restart is to find.
    crowded = shutil.copytree(folder / "cache", folder / "crowded", symlinks=True)
    shared = ours(folder, "encoder", crowded.name)
    with ThreadPoolExecutor() as pool:
        calls = [f"prepare_provider(Path({str(folder)!r}), {name!r})" for name in SHAPES]
        saved = [pool.submit(apart, call) for call in calls]
        if with_torch:
            pool.submit(apart, "compiled_encoder([LENGTHS[0]])")
        # All of these start before any shapes are remembered.
        fixed, varied, texts, images = (
            stack.enter_context(engine.load()) for engine in (shared, encoder, shared, resnet)
        )
        text_server, mixed_server, image_server = (
            stack.enter_context(server)
            for server in (shared.serve(), shared.serve(pad=PAD), resnet.serve())
        )
        lengths = [sentence(length) for length in LENGTHS]
        print(f"All lengths were warm after {warm_up(varied, lengths):.0f} s", flush=True)
    for each in saved:
        each.result()

    def provided(name):
        session = theirs(folder, name)
        return lambda request: session.run(None, request)[0]

    peers = {"provider": (provided("encoder"), steady := provided("encoder"))}
    crowds = {
        "encoder, 32 callers": concurrent("encoder", texts, text_server, steady, 32),
        "ResNet-50, 32 callers": concurrent(
            "ResNet-50", images, image_server, provided("ResNet-50"), 32
        ),
        "encoder, 128 callers of any length": mixed_callers(texts, mixed_server),
    }
    for _ in range(3):
        for contenders in crowds.values():
            rates(contenders, rounds=1)
        for _ in range(20):
            for call in (texts.infer, text_server.infer, fixed.infer):
                call(first_request("encoder"))
            for call in (images.infer, image_server.infer):
                call(first_request("ResNet-50"))
        wait_for_background_work()
    if with_torch:
        try:
            peers["torch.compile"] = (compiled_encoder(LENGTHS),) * 2
        except Exception:  # the others are still worth having
            traceback.print_exc()

    def after_closing(name):
        varied.close()
        return restarts(folder, name)

    return {
        "encoder, batch 1, ms": lambda: changing_lengths(fixed, varied, peers),
        "encoder, a lone request, ms": lambda: lone_request(
            fixed, text_server, first_request("encoder")
        ),
        "ResNet-50, a lone request, ms": lambda: lone_request(
            images, image_server, first_request("ResNet-50")
        ),
        **{f"{name}, requests a second": lambda c=c: rates(c) for name, c in crowds.items()},
        "ResNet-50, device tensors, ms": lambda: device_tensors(engines["ResNet-50 for batch 1"]),
        "encoder, restart": lambda: after_closing("encoder"),
        "ResNet-50, restart": lambda: after_closing("ResNet-50 for batch 1"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    add_after(parser)
    arguments, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        prepared = measures(Path(folder), stack, not arguments.no_compile)
        wait_until_exists(arguments.after)
        for name, measure in prepared.items():
            try:
                results[name] = measure()
            except Exception:  # the others are still worth having
                traceback.print_exc()
            report("traffic", results)


if __name__ == "__main__":
    main()
