"""The way of a build:

source -> ONNX graph -> calibrate -> set precision -> TensorRT plan
                                                     -> check, and record outputs, meanwhile

ONNX's libraries are slow to import, so only the paths that have a graph do it.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine_cache.builder.compiling.compile import (
    Plan,
    compile_network,
    input_dims,
    refuse_rounded_products,
)
from engine_cache.builder.compiling.libraries import require_keyed_tensorrt
from engine_cache.builder.compiling.network import new_network
from engine_cache.builder.graph_compiler import compile_file, compile_graph
from engine_cache.builder.head_start import Claim, Compiled, compiling_ahead, no_plan
from engine_cache.builder.job import Job
from engine_cache.builder.trying import CASES_NAME, DETAILS_NAME, EARLY_NAME, GPU_FREE_NAME
from engine_cache.errors import BuildError
from engine_cache.graph import onnxruntime_package
from engine_cache.process import events
from engine_cache.spec.declaration import Stage
from engine_cache.spec.file_params import own_metric
from engine_cache.spec.params import given_for
from engine_cache.spec.profiles import resolve_profiles

if TYPE_CHECKING:
    from engine_cache.builder.prepare import Graph

PLAN_NAME = "engine.plan"
_SWITCH_SECONDS = 1e-4  # each of TensorRT's many log lines waits this long for the other thread
_SIDE_BY_SIDE_BYTES = 2**30  # a larger graph is not in memory for two purposes at once


def build(payload: dict[str, Any], work: Path) -> dict[str, Any]:
    """Write the plan into `work`, and return what the description should say of it."""
    asked, visible = Job.from_json(payload["job"], work), os.environ.get("CUDA_VISIBLE_DEVICES")
    job = sparing_the_gpu(asked)
    watching, watched = None, "seen"
    if job.kind.runs_code:
        from engine_cache.builder.code import watch

        watching = watch.start(job.functions())
    elif metric := own_metric(job.params.metric):
        from engine_cache.builder.code import user_code, watch

        user_code.load(metric, "outputs", "reference")  # what this reads is in the key already
        watching, watched = watch.start([metric]), "seen by metric"
    if not job.kind.has_graph:
        plan, details = _from_function(job), dict[str, Any]()
        _write(plan, work)
    else:
        with compiling_ahead(job, partial(compile_file, None, job)) as claim:
            from engine_cache.builder.prepare import draft_graph, prepare_graph

            graph = draft_graph(job)
            if graph.settles_on_gpu and job.target != asked.target:
                _show_the_gpu_again(visible)
                graph = prepare_graph(job := asked)
            if "destination" in payload:  # first, since the graph is of most use if compiling fails
                from engine_cache.builder.saving import write_graph

                graph = graph.settle() if graph.settle else graph
                write_graph(graph, job, payload["destination"])
            plan, details = compile_and_record(graph, job, claim)
    if job.params.refittable:
        from engine_cache.runtime.refit import refittable_weights

        details["refittable_weights"] = refittable_weights(plan.data, job.params)
    return {
        **({watched: watching.seen.to_json()} if watching else {}),
        "inputs": [spec.to_json() for spec in plan.inputs],
        "outputs": [spec.to_json() for spec in plan.outputs],
        "metadata": {},
        "plugins": [Path(library).name for library in job.params.plugins],
        "built_on": {
            "host": os.uname().nodename,
            "gpu": job.target.device and job.target.device.name,
        },
        **details,
    }


def export(payload: dict[str, Any], work: Path) -> dict[str, Any]:
    """Run a model's function and its importers, and write their graph into `work`."""
    from engine_cache.builder import exporting

    return exporting.export(Job.from_json(payload["job"], work), work / "graph.tar")


def sparing_the_gpu(job: Job) -> Job:
    """Do without the GPU where the plan is the same, since CUDA is slow to start."""
    if _needs_gpu(job):
        return job
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    (job.work / GPU_FREE_NAME).touch()
    return replace(job, target=replace(job.target, device=None))


def _show_the_gpu_again(visible: str | None) -> None:
    """CUDA reads its variable only when it starts, which is with the first compilation."""
    if visible is None:
        del os.environ["CUDA_VISIBLE_DEVICES"]
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible


def _needs_gpu(job: Job) -> bool:
    params = job.params
    if job.target.device and params.precision != "fp32" and not onnxruntime_package.is_usable():
        return True  # an FP32 engine is then the check's reference
    return job.target.backend != "rtx" or job.kind.runs_code or bool(given_for(Stage.GPU, params))


def make_plan(job: Job) -> Compiled:
    """Only compile, for those who ask whether that can be done."""
    if not job.kind.has_graph:
        return _from_function(job), {}
    from engine_cache.builder.prepare import prepare_graph

    return compile_graph(prepare_graph(job), job)


def compile_and_record(graph: Graph, job: Job, claim: Claim = no_plan) -> Compiled:
    """Write a graph's plan, and beside it the outputs that its trial is to expect.

    A draft is checked meanwhile, since most pass as they are.
    """
    from concurrent.futures import ThreadPoolExecutor

    from engine_cache.builder.rows import followed
    from engine_cache.builder.trying.background import graph_bytes, recorded

    is_large = graph_bytes(graph.path) > _SIDE_BY_SIDE_BYTES
    if graph.settle and (is_large or _needs_gpu(job)):  # the check may then build engines too
        graph = graph.settle()
    sys.setswitchinterval(_SWITCH_SECONDS)
    with (
        recorded(graph.path, graph.profiles, job) as summary,
        followed(graph.path, graph.profiles, job.work) as rows,
        ThreadPoolExecutor(1) as pool,
    ):
        if is_large:
            summary()
        settled = pool.submit(graph.settle or (lambda: graph))
        try:
            plan, details = claim(graph.path, graph.profiles) or compile_graph(graph, job)
        except BuildError:
            if settled.result().path == graph.path:
                raise
        else:
            _write(plan, job.work)
        if (final := settled.result()).path == graph.path:
            details = {**details, **final.details, "graph": str(graph.path)}
            _require_recorded(cases := summary(), job)
            if (job.work / "reference").exists():
                (job.work / DETAILS_NAME).write_text(json.dumps(details))
            if (job.work / CASES_NAME).exists():
                details["cases"] = cases
            return plan, {**details, "rows": rows()}
    return compile_and_record(final, job)


def _require_recorded(cases: dict[str, Any], job: Job) -> None:
    """An engine is shared under its key, so its trial must not be weaker for a missing package."""
    never_recorded = job.params.plugins or job.params.dla_core is not None
    if not (cases["recorded"] or never_recorded or onnxruntime_package.is_usable()):
        reason = next(iter(cases["not_recorded"].values()))
        work = "Recording this model's outputs for its trial"
        raise onnxruntime_package.missing(work, f"Without it, {reason}")


def _write(plan: Plan, work: Path) -> None:
    """Write the plan. The first that a build makes is offered to a trial that may be waiting."""
    path, early = work / PLAN_NAME, work / EARLY_NAME
    if was_written := path.exists():
        path.unlink()
        early.unlink(missing_ok=True)
    if isinstance(plan.data, Path):
        plan.data.rename(path)
    else:
        path.write_bytes(plan.data)
    if not was_written:
        with contextlib.suppress(OSError):  # without links, the trial only starts later
            early.hardlink_to(path)
    with path.open("rb") as file:
        os.fsync(file.fileno())  # now, while the trial compiles kernels


def _from_function(job: Job) -> Plan:
    from engine_cache.builder.code.functions import call_plan_function, fill_network

    if job.kind.produces == "plan":
        plan = Plan(*call_plan_function(job.source, job.params))
        require_keyed_tensorrt(job.target)
        return plan
    network = new_network(job.params, job.target)
    _weights = fill_network(job.source, network.trt, network.definition, job.params)
    if job.must_undo_tf32 and not job.params.tf32:
        refuse_rounded_products(network)
    profiles = resolve_profiles(input_dims(network), job.params)
    events.stage(f"Compiling with TensorRT {job.target.version}")
    return compile_network(network, job.params, job.target, profiles, job.timing_cache)
