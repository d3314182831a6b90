"""The child's tasks for a model that TensorRT can't take whole: write its parts, and time them."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from engine_cache.builder.contest import Feeds, NewSizes, contest
from engine_cache.builder.job import Job
from engine_cache.builder.passes import Phase, Task, run_passes
from engine_cache.builder.prepare import load_graph, require_dims
from engine_cache.builder.probes import make_feeds
from engine_cache.errors import OUT_OF_MEMORY, BuildError, InputError
from engine_cache.graph import reference
from engine_cache.graph.before_splitting import drop_hopeless_boxes, switches_of
from engine_cache.graph.edits.fold import fix_inputs
from engine_cache.graph.io import load_model, save_model
from engine_cache.graph.mending.unrounded import always_rounded
from engine_cache.graph.names import match_layers
from engine_cache.graph.partition import Step, inside, model_of, partition
from engine_cache.graph.precision.half_operators import PRODUCTS, kind
from engine_cache.graph.surgery import prune, read_by
from engine_cache.graph.types import infer_types
from engine_cache.process import events
from engine_cache.spec.profiles import Profile, resolve_profiles
from engine_cache.spec.values import Shape, ShapeRange

_HEADROOM = 4  # over the largest size that probes give, on an axis whose size the data decides
_MOST_PROBES = 12  # in search of sizes that an engine has not met

Sizes = dict[ir.Value, Shape]


def write_parts(payload: dict[str, Any], work: Path) -> dict[str, Any]:
    """Write each step as an ONNX file, and describe it. Or else give a "refusal"."""
    job = Job.from_json(payload["job"], work)
    model, _ = load_graph(job)
    profiles = resolve_profiles(require_dims(model), job.params)
    layers = (str(node.name) for node in model.graph.all_nodes())
    match_layers(job.params.layer_precisions, layers, "layer_precisions")
    prune(model.graph)
    events.stage("Splitting the model")
    try:
        assumed = _settle_branches(model, job, profiles, payload["rejected"])
        infer_types(model)
        rejected = {*payload["rejected"], *drop_hopeless_boxes(model)}
        infer_types(model)
        results = [value for node in model.graph for value in node.outputs if value.name]
        sizes = _watcher(model, results, work)(feeds := _probe(model, job, profiles[0]))
        sizes |= {v: feeds[v.name].shape for v in model.graph.inputs if v.name in feeds}
        steps = partition(model.graph, rejected, {node: _work(node, sizes) for node in model.graph})
        engines = [step for step in steps if step.is_engine]
        fed = [value for step in engines for value in step.inputs]
        ranges, sized_by_data = _ranges(model, fed, profiles, job)
    except BuildError as error:
        if error.code == OUT_OF_MEMORY:
            raise
        return {"refusal": f"The sizes inside it can't be measured on made-up inputs: {error}"}
    if not engines:
        return {"refusal": "TensorRT can take no part of it that is worth an engine."}
    described = []
    for number, step in enumerate(steps, 1):
        part = model_of(step, model)
        own = [{str(v.name): each[v] for v in step.inputs} for each in ranges if step.is_engine]
        for value, original in zip(part.graph.inputs, step.inputs, strict=True):
            if not original.is_graph_input():
                value.shape = _shape([each[original] for each in ranges]) if own else None
        for value, original in zip(part.graph.outputs, step.outputs, strict=True):
            value.shape = ir.Shape([None] * len(sizes[original])) if own else None
        save_model(part, path := work / f"{payload['name']}.part{number}.onnx")
        if not step.is_engine and Path(f"{path}.data").exists():
            return {"refusal": "What TensorRT can't take of it has over 1 GiB of weights."}
        described.append(
            {"path": str(path), "profiles": own, **_describe(step, steps[number:], sized_by_data)}
        )
    outputs = [value.name for value in model.graph.outputs]
    return {"steps": described, "outputs": outputs, "assumed": assumed}


def _settle_branches(
    model: ir.Model, job: Job, profiles: Sequence[Profile], rejected: Sequence[str]
) -> dict[str, Any]:
    """Fix the inputs that choose the branch of a refused If to a probe's values, and return those.

    TensorRT builds both branches, and one may be unable to take the other's shapes.
    """
    if not (switches := switches_of(model.graph, rejected)):
        return {}
    feeds = _probe(model, job, profiles[0])
    assumed = {name: feeds[name].item() for name in switches}
    shapes = [
        {name: span for name, span in each.items() if name not in assumed} for each in profiles
    ]
    params = replace(job.params, constants=assumed, batch=None, shapes={}, profiles=shapes)
    fix_inputs(model, params)
    run_passes(Phase.FOLD, model, Task(params))
    return assumed


def _describe(step: Step, later: Sequence[Step], sized_by_data: set[ir.Value]) -> dict[str, Any]:
    return {
        "is_engine": step.is_engine,
        "is_sized_by_data": not sized_by_data.isdisjoint(step.inputs),
        "decides_sizes": any(not sized_by_data.isdisjoint(each.inputs) for each in later),
        "always_rounded": [node.name for node in step.nodes if always_rounded(inside(node))],
        "nodes": [node.name for node in step.nodes if node.op_type != "Constant"],
        "layers": [inner.name for node in step.nodes for inner in inside(node)],
        "inputs": [value.name for value in step.inputs],
        "outputs": [value.name for value in step.outputs],
    }


def _probe(model: ir.Model, job: Job, profile: Profile, end: str = "opt", seed: int = 0) -> Feeds:
    shapes = {name: getattr(span, end) for name, span in profile.items()}
    texts = [value for value in model.graph.inputs if value.dtype == ir.DataType.STRING]
    numbers: Any = ir.GraphView([v for v in model.graph.inputs if v not in texts], [], nodes=[])
    feeds = make_feeds(
        ir.Model(numbers, ir_version=model.ir_version), shapes, job.params, seed, end
    )
    return feeds | {str(v.name): np.full(shapes[str(v.name)], "1", object) for v in texts}


def _watcher(
    model: ir.Model, values: Iterable[ir.Value], scratch: Path
) -> Callable[[Feeds], Sizes]:
    """Return a function that runs the model, and gives the shapes of some of its tensors.

    It also types those that ONNX can't, as after one of onnxruntime's own operators.
    """
    copy, watched = model.clone(), {}
    twins = ir.convenience.create_value_mapping(copy.graph)
    copy.graph.outputs.clear()
    copy.opset_imports.setdefault("", 13)
    for value in values:
        twin = twins[str(value.name)]
        if isinstance(value.type, ir.TensorType):
            copy.graph.append(node := ir.node("Shape", [twin]))
            twin = node.outputs[0]
            twin.name = f"the shape of {value.name}"
        elif value.type:
            continue
        copy.graph.outputs.append(twin)
        watched[str(twin.name)] = value
    prune(copy.graph)
    session = reference.open_session(copy, scratch=scratch) if watched else None

    def watch(feeds: Feeds) -> Sizes:
        sizes = {}
        for name, array in reference.run(session, feeds).items() if session else ():
            if name != (value := watched[name]).name:
                sizes[value] = tuple(array.tolist())
            elif isinstance(array, np.ndarray):
                sizes[value], value.dtype = array.shape, ir.DataType.from_numpy(array.dtype)
        return sizes

    return watch


def _work(node: ir.Node, sizes: Sizes) -> float:
    """Count multiply-adds roughly. For a matrix product, the root below is the exact number."""

    def size(value: ir.Value) -> int:
        weight = ir.convenience.get_const_tensor(value)
        return math.prod(sizes.get(value, ())) if weight is None else weight.size

    total = 0.0
    for product in (each for each in inside(node) if kind(each) in PRODUCTS):
        factors = sorted(map(size, read_by(product)))[-2:]
        total += max(*factors, math.sqrt(math.prod(factors) * max(map(size, product.outputs))))
    return total


def _ranges(
    model: ir.Model, values: Sequence[ir.Value], profiles: Sequence[Profile], job: Job
) -> tuple[list[dict[ir.Value, ShapeRange]], set[ir.Value]]:
    """Return the ranges of tensors in each profile, and the tensors whose size the data decides.

    Both come from running the model at each profile's three ends.
    """
    inner = [value for value in dict.fromkeys(values) if not value.is_graph_input()]
    watch, found, sized_by_data = _watcher(model, inner, job.work), [], set()
    for profile in profiles:
        ends = []
        for end in ShapeRange._fields if inner else ():
            probes = [_probe(model, job, profile, end, seed) for seed in (0, 1)]
            ends.append(list(map(watch, probes)))
            # Two probes may both reach a limit, such as the most boxes. Zeros seldom do.
            zeros = {n: 0 * a if a.dtype.kind == "f" else a for n, a in probes[0].items()}
            with contextlib.suppress(BuildError):
                ends[-1].append(watch({name: np.asarray(a) for name, a in zeros.items()}))
        ranges = {value: profile[str(value.name)] for value in model.graph.inputs}
        found.append(ranges | {v: _range([[run[v] for run in end] for end in ends]) for v in inner})
        sized_by_data |= {v for v in inner for end in ends if len({run[v] for run in end}) > 1}
    return found, sized_by_data


def _range(ends: Sequence[Sequence[Shape]]) -> ShapeRange:
    """`ends` has a tensor's shapes in several runs at each end of the model's range."""
    if len({len(shape) for end in ends for shape in end}) > 1:
        raise BuildError("a tensor between two parts has no fixed number of axes.")
    spans = []
    for sizes in zip(*(zip(*end, strict=True) for end in ends), strict=True):
        low, high = min(map(min, sizes)), max(map(max, sizes))
        if any(len(set(end)) > 1 for end in sizes):
            low, high = 1, _HEADROOM * high
        spans.append((low, max(low, *sizes[1]), high))
    return ShapeRange(*(tuple(span[end] for span in spans) for end in range(3)))


def _shape(ranges: Sequence[ShapeRange]) -> ir.Shape:
    axes = zip(*(shape for each in ranges for shape in each), strict=True)
    return ir.Shape([sizes[0] if len(set(sizes)) == 1 else None for sizes in axes])


def time_parts(payload: dict[str, Any], work: Path) -> dict[str, Any]:
    """Time the "whole" model in onnxruntime and its "parts", in rounds on one probe."""
    from engine_cache.runtime.session import Session

    job = Job.from_json(payload["job"], work)
    model, _ = load_graph(job)
    probe = partial(_probe, model, job, resolve_profiles(require_dims(model), job.params)[0])
    events.stage("Timing the parts")
    with contextlib.ExitStack() as stack:
        sessions: list[Session] = []
        watched: list[NewSizes] = []

        def on_cpu(model: ir.Model) -> Callable[[Feeds], Feeds]:
            return partial(
                reference.run, reference.open_session(model, optimize=True, scratch=work)
            )

        def runner(step: Mapping[str, Any]) -> Callable[[Feeds], Feeds]:
            if "way" not in step:
                return on_cpu(load_model(Path(step["path"])))
            plan = Path(step["path"]).read_bytes()
            sessions.append(stack.enter_context(Session(plan, job.params, **step["way"])))
            if not step["is_sized_by_data"]:
                return sessions[-1].infer
            watched.append(NewSizes(sessions[-1].infer, sessions[-1].inputs))
            return watched[-1].run

        steps = [(runner(step), step["inputs"]) for step in payload["steps"]]

        def in_turn(feeds: Feeds) -> None:
            known = dict(feeds)
            for run, inputs in steps:
                known |= run({name: known[name] for name in inputs})

        def kernels() -> int:
            return sum(len(session._runtime_cache()) for session in sessions)

        for seed in range(_MOST_PROBES):
            if not all(each.has_seen_enough for each in watched):
                with contextlib.suppress(BuildError, InputError):  # the model may refuse a probe
                    in_turn(probe(seed=seed))
        feeds, wait = probe(), sum(each.wait for each in watched)
        try:
            rounds = contest(partial(in_turn, feeds), partial(on_cpu(model), feeds), kernels, wait)
        except InputError as error:
            return {"refusal": f"Its parts don't fit together: {error}"}
    if rounds.parts_win:
        return rounds._asdict()
    refusal = (
        f"Split, it takes {1000 * min(rounds.parts):.2f} ms on this GPU, and whole in onnxruntime "
        f"{1000 * min(rounds.whole):.2f} ms."
    )
    if wait > min(rounds.whole):
        refusal += " TensorRT has to prepare a part anew for each size that the data gives it."
    return {**rounds._asdict(), "refusal": refusal}
