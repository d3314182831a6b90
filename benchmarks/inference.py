"""ResNet-50 in FP16, from host arrays and device tensors, beside its peers and its limit."""

import argparse
import copy
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torchvision

from benchmarks import models
from benchmarks.bare import Bare
from benchmarks.measure import report, side_by_side
from engine_cache import BuildParams, EngineCache
from engine_cache.runtime.cuda import use_gpu

os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"


def polygraphy_runner(plan):
    from polygraphy.backend.trt import TrtRunner, engine_from_bytes

    runner = TrtRunner(engine_from_bytes(plan))
    runner.activate()
    return runner


def torch_peers(compiled):
    """The same architecture in FP16 with channels last. Weights don't affect its speed."""
    torch.backends.cudnn.benchmark = True
    network = torchvision.models.resnet50().eval().half().cuda()
    network = network.to(memory_format=torch.channels_last)

    def eager(images):
        return network(images.to(torch.half, memory_format=torch.channels_last)).float()

    peers = {"PyTorch eager": eager}
    if compiled:
        peers["torch.compile"] = torch.compile(eager, mode="reduce-overhead", dynamic=False)
    return peers


def milliseconds(work, calls):
    """Time each function over a run of calls that ends when the GPU has finished."""

    def repeated(function):
        def run():
            for _ in range(calls):
                function()
            torch.cuda.synchronize()

        run()
        return run

    timed = side_by_side({name: repeated(function) for name, function in work.items()})
    return {
        name: {k: v if k == "runs" else 1000 * v / calls for k, v in seconds.items()}
        for name, seconds in timed.items()
    }


def prepared(cache, model, batch):
    engine = cache.get(model, BuildParams(precision="fp16", batch=batch))
    engine.load().close()
    return engine


def measure(engine, peers):
    batch = engine.inputs[0].shape[0]
    print(f"Measuring batch {batch} at {time.strftime('%X')}", flush=True)
    images = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)
    plan, tensor = engine.path.read_bytes(), torch.from_numpy(images).cuda()
    with engine.load() as session:
        expected = session.infer(images)["logits"]
        pinned, output = (torch.from_numpy(a).pin_memory().numpy() for a in (images, expected))

        def require_right(theirs):
            assert np.linalg.norm(theirs - expected) < 0.01 * np.linalg.norm(expected)

        bare, graph = (Bare(plan, session._runtime_cache(), graph) for graph in (False, True))
        for limit in (bare, graph):
            limit.bind(images)
            for _ in range(3):  # the first call records the graph
                output[:] = 0
                limit.infer(images, output)
            require_right(output)
        runner, stream = polygraphy_runner(plan), torch.cuda.current_stream()
        require_right(runner.infer({"input": images})["logits"])

        host = {
            "engine_cache": lambda: session.infer(images),
            "engine_cache, pinned": lambda: session.infer(pinned),
            "Polygraphy": lambda: copy.deepcopy(runner.infer({"input": images})),
            "bare loop": lambda: bare.infer(images, output),
            "bare CUDA graph": lambda: graph.infer(images, output),
            "bare CUDA graph, pinned": lambda: graph.infer(pinned, output),
        }
        device = {
            "engine_cache": lambda: session.infer(tensor),
            "engine_cache, stream=": lambda: session.infer(tensor, stream=stream),
            "Polygraphy": lambda: runner.infer({"input": tensor}, copy_outputs_to_host=False),
            "bare loop": bare.launch,
            "bare CUDA graph": graph.launch,
            "bare loop, waiting": lambda: (bare.launch(), bare.wait()),
            "bare CUDA graph, waiting": lambda: (graph.launch(), graph.wait()),
        }
        for name, peer in peers.items():
            host[name] = lambda peer=peer: peer(torch.from_numpy(images).cuda()).cpu()
            device[name] = lambda peer=peer: peer(tensor)
        calls = 100 if batch == 1 else 25
        return {
            f"host arrays, batch {batch}, ms": milliseconds(host, calls),
            f"device tensors, batch {batch}, ms": milliseconds(device, calls),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    peers = torch_peers(compiled=not parser.parse_args().no_compile)
    use_gpu(0)
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        cache, model, results = EngineCache(folder, backend="rtx"), models.resnet(50, False), {}
        with ThreadPoolExecutor() as pool:
            engines = list(pool.map(lambda batch: prepared(cache, model, batch), (32, 1)))
        for engine in engines:
            results |= measure(engine, peers)
            report("inference", results)


if __name__ == "__main__":
    main()
