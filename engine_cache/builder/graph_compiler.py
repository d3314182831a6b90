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
from engine_cache.display import log
from engine_cache.errors import BuildError, ModelError, ParamsError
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
    if not job.must_undo_tf32:
        return _parse_and_compile(profiles, job, path)
    rewritten, rounded = _unrounded(path, profiles, job.work)
    try:
        compiled = _parse_and_compile(profiles, job, rewritten)
    except (BuildError, ModelError):
        if rewritten != path:
            _parse_and_compile(profiles, job, path)  # whose error names only the user's own nodes
        raise
    # Only now, since a model that TensorRT can't take may yet be split into parts that obey.
    if rounded and not job.params.tf32:
        raise ParamsError(
            f"TensorRT-RTX would ignore tf32=False for the node {rounded[0]}.",
            "Leave it out, export that node as plain products, or build with classic TensorRT.",
            setting="tf32",
        )
    return compiled


def _unrounded(path: Path, profiles: list[Profile] | None, work: Path) -> tuple[Path, list[str]]:
    """Return a graph for TensorRT alone, and the nodes in it that still round."""
    from engine_cache.graph.io import load_model, save_model
    from engine_cache.graph.mending.recurrent import unroll_single_steps
    from engine_cache.graph.mending.unrounded import always_rounded, unround_products

    model = load_model(path, lazily=True)
    if profiles:
        unroll_single_steps(model, profiles)
    if unround_products(model):
        save_model(model, path := work / "unrounded.onnx")
    return path, [f"{n.name!r} ({n.op_type})" for n in always_rounded(model.graph.all_nodes())]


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
