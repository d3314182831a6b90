"""Models that TensorRT can't take whole, through InferenceSession.

    python -m benchmarks.splitting [--prepare] [detector] [voice] [vad]

The detector has YOLOv8n's head and about its work, with seeded weights. The voice is Piper's, from
the hub or else piper.onnx in the models' folder. The voice detector is Silero's, from
$ENGINE_CACHE_TEST_DATA. Without a GPU, onnxruntime answers and the engines are only built. With
ENGINE_CACHE_BENCHMARK_REHEARSAL=1 and an empty cache, it also stands in for those engines.

The parts are checked and timed one by one, also where the session does not keep the split.
"""

import json
import os
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks import models
from benchmarks.measure import report, side_by_side, summary
from engine_cache import BuildParams, EngineCache
from engine_cache.integrations.onnxruntime import InferenceSession
from engine_cache.integrations.onnxruntime.parts import SplitSession
from engine_cache.internals import Internals
from engine_cache.process import machine
from tests.support import make_model, node

FOLDER = Path(tempfile.gettempdir(), "engine-cache-splitting")
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
CLASSES, CANDIDATES, THRESHOLD = 80, 200, 0.25
REHEARSING = os.environ.get("ENGINE_CACHE_BENCHMARK_REHEARSAL") == "1"
RUNS_ENGINES = REHEARSING or bool(machine.gpus().devices)
# Of a relative error. TF32 cuts off bits, where FP16 rounds them, and so shrinks all scores.
ROUNDED, UNROUNDED = 0.04, 1e-3
NOISY_CALLS, NOISY_SECONDS = 40, 5


def detector_model(class_bias):
    """Like YOLOv8n: 8,400 boxes with 80 scores each, 51 convolutions and 4.1 G multiply-adds."""
    random, nodes, weights = np.random.default_rng(0), [], {}

    def add(operator, *inputs, **attributes):
        nodes.append(node(operator, list(inputs), [name := f"t{len(nodes)}"], **attributes))
        return name

    def constant(value, dtype=np.int64):
        weights[name := f"w{len(weights)}"] = np.array(value, dtype)
        return name

    def conv(x, before, after, size=3, stride=1, bias=None):
        scale = (2.2 / (before * size * size)) ** 0.5
        filters = constant(scale * random.standard_normal((after, before, size, size)), np.float32)
        offsets = constant(np.full(after, bias or 0), np.float32)
        y = add("Conv", x, filters, offsets, pads=[size // 2] * 4, strides=[stride] * 2)
        return y if bias is not None else add("Mul", y, add("Sigmoid", y))

    x, boxes, scores = conv("images", 3, 16, stride=2), [], []
    for width, side, blocks in ((32, 160, 1), (64, 80, 4), (128, 40, 6), (256, 20, 3)):
        x = conv(x, width // 2, width, stride=2)
        for _ in range(blocks):
            branch = conv(conv(x, width, width // 2), width // 2, width, 1)
            x = add("Mul", add("Add", x, branch), constant(0.7, np.float32))
        if side == 160:
            continue
        reach, logits = (
            conv(conv(conv(x, width, inner), inner, inner), inner, count, 1, bias=bias)
            for inner, count, bias in ((64, 4, 0), (CLASSES, CLASSES, class_bias))
        )
        cells = np.indices((side, side))
        reach = add("Mul", add("Sigmoid", reach), constant([[[-4]], [[-4]], [[4]], [[4]]], "f"))
        corners = add("Add", reach, constant(np.concatenate([cells, cells]), np.float32))
        corners = add("Mul", corners, constant(640 / side, np.float32))
        boxes.append(add("Reshape", corners, constant([1, 4, -1])))
        scores.append(add("Reshape", logits, constant([1, CLASSES, -1])))
    boxes, logits = add("Concat", *boxes, axis=2), add("Concat", *scores, axis=2)
    limits = constant([100]), constant([0.45], np.float32), constant([THRESHOLD], np.float32)
    picked = constant([0, 2])
    nodes += [
        node("Transpose", [boxes], ["boxes"], perm=[0, 2, 1]),
        node("Sigmoid", [logits], ["scores"]),
        node("NonMaxSuppression", ["boxes", "scores", *limits], ["rows"]),
        node("Gather", ["rows", picked], ["places"], axis=1),
        node("GatherND", ["boxes", "places"], ["found"]),
        node("GatherND", ["scores", "rows"], ["confidence"]),
    ]
    outputs = {"found": ["k", 4], "confidence": ["k"]}
    model = make_model(nodes, {"images": [1, 3, 640, 640]}, outputs, weights)
    model.graph.output.append(onnx.helper.make_tensor_value_info("rows", 7, ["k", 3]))
    return model


def detector_file(feeds):
    """Set the classes' bias so that as many boxes pass the threshold as in a busy photo."""
    if not (path := FOLDER / "detector.onnx").exists():
        model = detector_model(0)
        model.graph.output.append(onnx.helper.make_tensor_value_info("scores", 1, None))
        (scores,) = onnxruntime.InferenceSession(model.SerializeToString()).run(["scores"], feeds)
        last = np.sort(scores.max(axis=1)[0])[-CANDIDATES].item()
        bias = np.log(THRESHOLD / (1 - THRESHOLD)) - np.log(last / (1 - last))
        onnx.save(detector_model(bias), aside := FOLDER / f"{os.getpid()}.onnx")
        aside.rename(path)
    return path


def ready(cache, path, params, feeds):
    """Return our session once it has all that it will get."""
    if not machine.gpus().devices:  # where a session builds nothing
        print(Internals(cache).parts(path, params, build=True).summary, flush=True)
    session = InferenceSession(path, params=params, cache=cache)
    session.run(None, feeds)
    print(session.wait(), flush=True)
    session.run(None, feeds)
    return session


def compared(ours, plain, feeds, others, calls):
    work = {"ours": partial(ours.run, None, feeds), **others}
    side_by_side(work, rounds=1, calls=max(3, calls // 4))
    seconds = side_by_side(work, rounds=7, calls=calls)
    # Last and apart, since its threads spin on every core for a while after each call.
    seconds |= side_by_side({"onnxruntime": partial(plain.run, None, feeds)}, rounds=7)
    status = ours.status()
    return {"answering": status.answering, "reason": status.reason, "seconds": seconds}


def split_of(cache, path, params):
    """Return the parts on the GPU, even if they were found slower, and that timing's rounds."""
    parts = Internals(cache).parts(path, params, build=True)
    rounds = json.loads(parts.timing.read()) if parts.timing else None
    if not parts.steps:
        raise RuntimeError(parts.refusal)
    return SplitSession(replace(parts, timing=None)), rounds


def walk(split, feeds):
    """Return every tensor between the parts, and each part's seconds."""
    known, seconds = dict(feeds), []
    for run, inputs in split.steps:
        given, start = {name: known[name] for name in inputs}, time.perf_counter()
        outputs = run(given)
        seconds.append(time.perf_counter() - start)
        known |= outputs
    return known, seconds


def seconds_by_part(split, feeds, calls):
    first, *later = (walk(split, feeds)[1] for _ in range(calls + 1))
    return {"first call": first, "later": [summary(each) for each in zip(*later, strict=True)]}


def relative_error(actual, expected):
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def check_boxes(split, path, feeds, tolerance):
    """Tell a fault from rounding, which moves a box across a threshold or swaps two near ties.

    The engine's boxes and scores must be close to onnxruntime's. And from those very numbers, the
    model's own NMS must give exactly the split's results.
    """
    ends, results = ["boxes", "scores"], ["rows", "found", "confidence"]
    halves = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(onnx.load(path)))
    network, nms = (
        onnxruntime.InferenceSession(halves.extract_model(*half).SerializeToString())
        for half in ((["images"], ends), (ends, results))
    )
    ours, theirs = walk(split, feeds)[0], dict(zip(ends, network.run(ends, feeds), strict=True))
    errors = {name: relative_error(ours[name], theirs[name]) for name in ends}
    redone = nms.run(results, {name: ours[name] for name in ends})
    is_exact = all(map(np.array_equal, redone, map(ours.get, results)))
    rows, expected = ({*map(tuple, each)} for each in (ours["rows"], nms.run(results, theirs)[0]))
    return {
        "relative errors": errors,
        "NMS is exact on the engine's scores": is_exact,
        "boxes": len(expected),
        "boxes that differ": len(rows ^ expected),
        "right": is_exact and max(errors.values()) < tolerance,
    }


def detector(cache, measuring, **settings):
    feeds = {"images": np.random.default_rng(0).standard_normal((1, 3, 640, 640), np.float32)}
    path = detector_file(feeds)
    ours = ready(cache, path, params := BuildParams(**settings), feeds)
    cut = cache.get(path, replace(params, outputs=["boxes", "scores"]))
    if not measuring:
        return None
    plain, others = onnxruntime.InferenceSession(path), {}
    if machine.gpus().devices:
        others["the engine without NMS"] = partial(cut.load().infer, feeds)
    result = compared(ours, plain, feeds, others, calls=100 if others else 1)
    for name in others:
        result["ratio"] = result["seconds"]["ours"]["median"] / result["seconds"][name]["median"]
    if RUNS_ENGINES:
        split, _ = split_of(cache, path, params)
        result["seconds by part"] = seconds_by_part(split, feeds, 3 if REHEARSING else 100)
        result |= check_boxes(
            split, path, feeds, ROUNDED if settings.get("tf32", True) else UNROUNDED
        )
    return result


def voice(cache, measuring):
    if not (path := models.folder() / "piper.onnx").exists():
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(*VOICE))
    feeds = {
        "input": np.random.default_rng(0).integers(1, 100, (1, 100)),
        "input_lengths": np.array([100]),
        "scales": np.array([0, 1, 0], np.float32),  # no noise
    }
    params = BuildParams(shapes={"input": "1x8:1x64:1x256"})
    ours = ready(cache, path, params, feeds)
    noisy = {**feeds, "scales": np.array([0.667, 1, 0.8], np.float32)}  # Piper's defaults
    return measuring and with_error(cache, ours, path, params, feeds, noisy)


def vad(cache, measuring):
    path = Path(os.environ["ENGINE_CACHE_TEST_DATA"], "onnx", "silero_vad.onnx")
    feeds = {
        "input": np.sin(np.arange(576, dtype=np.float32) / 9)[None],
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": np.array(16000),
    }
    params = BuildParams(
        shapes={name: feeds[name].shape for name in ("input", "state")}, tf32=False
    )
    ours = ready(cache, path, params, feeds)
    return measuring and with_error(cache, ours, path, params, feeds)


def with_error(cache, ours, path, params, feeds, noisy=None):
    """With `noisy` inputs, each call has other sizes inside the model."""
    plain = onnxruntime.InferenceSession(path)
    result = compared(ours, plain, feeds, {}, calls=3)
    if not RUNS_ENGINES:
        return result
    split, result["rounds of the stored timing"] = split_of(cache, path, params)
    result["seconds by part"] = seconds_by_part(split, feeds, 5)
    errors = list(map(relative_error, split.infer(feeds).values(), plain.run(None, feeds)))
    is_right = max(errors) < (ROUNDED if params.tf32 else UNROUNDED)
    result |= {"the split's relative errors": errors, "right": is_right}
    pairs = zip(ours.run(None, feeds), plain.run(None, feeds), strict=True)
    result["the session's relative errors"] = [relative_error(*pair) for pair in pairs]
    calls, end = [], time.monotonic() + NOISY_SECONDS
    while noisy and len(calls) < NOISY_CALLS and time.monotonic() < end:
        known, seconds = walk(split, noisy)
        calls.append({"samples": known["output"].size, "seconds by part": seconds})
    return result | ({"calls with noise": calls} if noisy else {})


MEASURES = {
    "detector fp32": partial(detector, precision="fp32"),
    "detector fp16": partial(detector, precision="fp16"),
    "detector without tf32": partial(detector, tf32=False),
    "voice": voice,
    "vad": vad,
}

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    measuring, named = "--prepare" not in sys.argv, [a for a in sys.argv[1:] if a != "--prepare"]
    if REHEARSING:
        from tests.support.split import stand_in_for_parts

        stand_in_for_parts(setattr)
    cache, results, failed = EngineCache(FOLDER / "cache"), {}, False
    for name, measure in MEASURES.items():
        if not named or name.startswith(tuple(named)):
            try:
                results[name] = measure(cache, measuring)
                failed |= measuring and not results[name].get("right", True)
            except Exception:  # the others are still of use
                failed = True
                traceback.print_exc()
            if measuring:
                report("splitting", results)
    sys.exit(failed)
