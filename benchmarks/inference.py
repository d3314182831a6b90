"""ResNet-50 in FP16, from host arrays and device tensors, beside its peers and its limit."""

import argparse
import contextlib
import copy
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torchvision

from benchmarks import models, provider
from benchmarks.bare import Bare
from benchmarks.measure import add_after, report, side_by_side, wait_until_exists
from engine_cache import BuildParams, EngineCache
from engine_cache.runtime.cuda import use_gpu

os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
CALLS = {32: 25, 1: 100}  # in a round, by batch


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


def prepared(folder, batch):
    """Return our engine, and its FP16 graph for the provider, which can't make one."""
    cache, model = EngineCache(folder, backend="rtx"), models.resnet(50, trained=False)
    params = BuildParams(precision="fp16", batch=batch)
    engine = cache.get(model, params)
    cache.save_onnx(model, params, graph := folder / f"{batch}.onnx")
    return engine, graph


def contenders(engine, model, peers, stack):
    shape = engine.inputs[0].shape
    images = np.random.default_rng(0).standard_normal(shape, np.float32)
    plan, tensor = engine.path.read_bytes(), torch.from_numpy(images).cuda()
    # A session that has seen both kinds of input would copy each device tensor.
    session, on_device = (stack.enter_context(engine.load()) for _ in range(2))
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
    provided, to_bind = (
        provider.open_session(model, model.with_suffix(""), {"input": [shape] * 3})
        for _ in range(2)
    )
    logits = tensor.new_empty(expected.shape)
    bound = provider.on_device(to_bind, input=tensor, logits=logits)
    for _ in range(5):  # until each replays a graph
        require_right(provided.run(None, {"input": images})[0])
        require_right(torch.from_dlpack(on_device.infer(tensor)["logits"]).cpu().numpy())
        logits.zero_()
        torch.cuda.synchronize()
        bound()
        require_right(logits.cpu().numpy())

    host = {
        "engine_cache": lambda: session.infer(images),
        "engine_cache, pinned": lambda: session.infer(pinned),
        "provider": lambda: provided.run(None, {"input": images}),
        "Polygraphy": lambda: copy.deepcopy(runner.infer({"input": images})),
        "bare loop": lambda: bare.infer(images, output),
        "bare CUDA graph": lambda: graph.infer(images, output),
        "bare CUDA graph, pinned": lambda: graph.infer(pinned, output),
    }
    device = {
        "engine_cache": lambda: on_device.infer(tensor),
        "engine_cache, stream=": lambda: on_device.infer(tensor, stream=stream),
        "provider": lambda: (bound(), logits),  # a binding doesn't keep its tensors alive
        "Polygraphy": lambda: runner.infer({"input": tensor}, copy_outputs_to_host=False),
        "bare loop": bare.launch,
        "bare CUDA graph": graph.launch,
        "bare loop, waiting": lambda: (bare.launch(), bare.wait()),
        "bare CUDA graph, waiting": lambda: (graph.launch(), graph.wait()),
    }
    for name, peer in peers.items():
        peer(tensor)  # compiles it
        host[name] = lambda peer=peer: peer(torch.from_numpy(images).cuda()).cpu()
        device[name] = lambda peer=peer: peer(tensor)
    return {"host arrays": host, "device tensors": device}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    add_after(parser)
    arguments, tables = parser.parse_args(), {}
    peers = torch_peers(compiled=not arguments.no_compile)
    use_gpu(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.ExitStack() as stack,
        torch.inference_mode(),
    ):
        with ThreadPoolExecutor() as pool:
            built = {batch: pool.submit(prepared, Path(folder), batch) for batch in CALLS}
        for batch, calls in CALLS.items():
            for kind, work in contenders(*built[batch].result(), peers, stack).items():
                tables[f"{kind}, batch {batch}, ms"] = work, calls
        wait_until_exists(arguments.after)
        report("inference", {title: milliseconds(*table) for title, table in tables.items()})


if __name__ == "__main__":
    main()
