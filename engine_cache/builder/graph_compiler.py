"""From a finished graph to its plan, with the rewrites that only TensorRT is to see."""

from __future__ import annotations

import gc
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from engine_cache.builder.compiling.compile import compile_network, input_dims
from engine_cache.builder.compiling.grid_sample import restore_cubic_layers
from engine_cache.builder.compiling.network import (
    embed_parser_plugins,
    new_network,
    new_parser,
    parse,
)
from engine_cache.builder.compiling.range_ends import require_runnable_ends
from engine_cache.builder.head_start import Compiled
from engine_cache.builder.job import Job
from engine_cache.display import first_few, log
from engine_cache.errors import OUT_OF_MEMORY, BuildError, ModelError, ParamsError, without_remedy
from engine_cache.process import events
from engine_cache.spec.profiles import Profile, resolve_profiles

if TYPE_CHECKING:
    from engine_cache.builder.prepare import Graph


def compile_graph(graph: Graph, job: Job) -> Compiled:
    if not graph.settle:
        gc.collect()  # a graph is full of cycles, and TensorRT needs the memory of its weights
    try:
        plan, details = compile_file(graph.profiles, job, graph.path)
    except BuildError as error:
        if error.code != "compiler_failed" or not (other := _without_loops(graph, job)):
            raise
    else:
        return plan, {**graph.details, **details}
    plan, details = compile_file(other.profiles, job, other.path)
    return plan, {**graph.details, **details}


def _without_loops(graph: Graph, job: Job) -> Graph | None:
    """A second try only, since the check and the user's settings know recurrent layers whole."""
    from engine_cache.graph.io import load_model, save_model
    from engine_cache.graph.mending.recurrent import unroll_single_steps

    model = load_model(graph.path, lazily=True)
    if not unroll_single_steps(model, graph.profiles):
        return None
    log.info("TensorRT failed on the model. Trying its one-step recurrent layers without loops.")
    save_model(model, path := job.work / "unrolled.onnx")
    return replace(graph, path=path)


def compile_file(profiles: list[Profile] | None, job: Job, path: Path) -> Compiled:
    """With no profiles, they follow from the inputs as TensorRT reads them."""
    reason = ""
    try:
        if job.must_undo_tf32 and (rewritten := _unrounded(path, profiles, job)):
            return _parse_and_compile(profiles, job, rewritten)
    except (BuildError, ModelError) as error:
        if error.code == OUT_OF_MEMORY:
            raise
        reason = without_remedy(error)
    compiled = _parse_and_compile(profiles, job, path)  # its errors name only the user's own nodes
    if reason:
        _object_to_rounding(job, f"this model, whose products can't be rewritten. {reason}")
    return compiled


def _unrounded(path: Path, profiles: list[Profile] | None, job: Job) -> Path | None:
    """Only for TensorRT: the check, the trial and a saved graph know each product as it was."""
    from engine_cache.graph.io import load_model, save_model
    from engine_cache.graph.mending.recurrent import unroll_single_steps
    from engine_cache.graph.mending.unrounded import always_rounded, unround_products

    model = load_model(path, lazily=True)
    if profiles:
        unroll_single_steps(model, profiles)
    is_changed = unround_products(model)
    if nodes := always_rounded(model.graph.all_nodes()):
        named = first_few(f"{node.name!r} ({node.op_type})" for node in nodes)
        _object_to_rounding(job, f"{named}: products inside a node can't be rewritten.")
    if not is_changed:
        return None
    save_model(model, rewritten := job.work / "unrounded.onnx")
    return rewritten


def _object_to_rounding(job: Job, where: str) -> None:
    if job.params.tf32:  # the variable is meant for every program, so it refuses no model
        log.warning("TensorRT-RTX ignores NVIDIA_TF32_OVERRIDE=0 for %s", where)
        return
    raise ParamsError(
        f"TensorRT-RTX would ignore tf32=False (--no-tf32) for {where}",
        "Drop that setting, or build with classic TensorRT.",
        setting="tf32",
    )


def _parse_and_compile(profiles: list[Profile] | None, job: Job, path: Path) -> Compiled:
    events.stage(f"Compiling with TensorRT {job.target.version}")
    start, details = time.monotonic(), {}
    network = new_network(job.params, job.target)
    parser = new_parser(network, job.params)
    parse(parser, path)
    restore_cubic_layers(network, path)
    if job.params.version_compatible:
        embed_parser_plugins(network, parser)
    if profiles is None:
        profiles = resolve_profiles(input_dims(network), job.params)
    require_runnable_ends(network, profiles)
    if job.params.dla_core is not None:
        from engine_cache.builder.dla import configure_dla

        details = configure_dla(network, job.params)
    plan = compile_network(network, job.params, job.target, profiles, job.timing_cache, path)
    return plan, {**details, "tensorrt_seconds": time.monotonic() - start}
