"""A model that TensorRT can't take whole: ordinary engines for its large parts, and one entry.

That entry lists the steps, and its file holds the ONNX models of those that onnxruntime runs.
"""

from __future__ import annotations

import json
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from engine_cache.display import log
from engine_cache.engine import Engine
from engine_cache.errors import (
    OUT_OF_MEMORY,
    AccuracyError,
    BuildError,
    CacheMissError,
    EngineCacheError,
    ParamsError,
    PlanRejectedError,
    StoreError,
    TrialError,
    without_remedy,
)
from engine_cache.process.forking import no_fork
from engine_cache.request import best
from engine_cache.request.loading import bring_cases, engine_of, tried
from engine_cache.request.request import Request, make_request
from engine_cache.request.split_key import split_key
from engine_cache.spec import privacy
from engine_cache.spec.deadline import Deadline
from engine_cache.spec.declaration import Stage
from engine_cache.spec.key import Key
from engine_cache.spec.params import BuildParams, bearing_on
from engine_cache.spec.patterns import matching
from engine_cache.spec.sources import KINDS
from engine_cache.spec.target import Target
from engine_cache.store.entries import DamagedError, Entry
from engine_cache.store.index import uncounted
from engine_cache.store.tiers import Tiers

if TYPE_CHECKING:
    from engine_cache.store.turn import Turn

Step = dict[str, Any]
Obtain = Callable[[Tiers, Request, Deadline], Engine]

_RANGES = ("batch", "shapes", "profiles")
# These are about the whole model, and are used up before it is split.
_SPENT = (*_RANGES, "shape_values", "input_dims", "input_order", *bearing_on(Stage.EDITS))
# These would need the parts' own samples or names, or can't be had in onnxruntime.
_REFUSED = (
    *("calibration", "metric", "tensor_ranges", "io_types", "io_formats", "importers", "plugins"),
    *("dla_core", "layer_devices", "refittable"),
)
# The first rounds look for the nodes at fault, in so many builds. Later ones give up whole parts.
_MOST_ROUNDS, _SEARCHING_ROUNDS, _MOST_ATTEMPTS = 5, 2, 40
# The machine may have been busy throughout a timing, so a split that lost gets another, later on.
_SECOND_TIMING_SECONDS = 3600


class Whole(NamedTuple):
    """As much of a request as it takes to find its parts. A lock file has that, with no model."""

    key: Key
    label: str
    params: BuildParams
    target: Target


@dataclass(frozen=True)
class Parts:
    """A split model. If there is a `refusal`, onnxruntime should keep the whole of it."""

    entry: Entry
    engines: Mapping[int, Engine]  # by the number of the step
    timing: Entry | None  # on this kind of GPU
    origin: str

    @property
    def steps(self) -> list[Step]:
        return list(self.entry.description["steps"])

    @property
    def assumed(self) -> dict[str, Any]:
        """The inputs whose values the parts are made for."""
        return dict(self.entry.description["assumed"])

    @property
    def refusal(self) -> str | None:
        return (self.timing or self.entry).description.get("refusal")

    @property
    def runs_in(self) -> str:
        return "onnxruntime" if self.refusal else "parts"

    @property
    def summary(self) -> str:
        sizes = (f"{_runner(step)} ({step['nodes']})" for step in self.steps)
        condition = "".join(f", if {name!r} is {value}" for name, value in self.assumed.items())
        return self.refusal or f"Its nodes run in {', then '.join(sizes)}{condition}."

    def models(self) -> dict[int, bytes]:
        """Return the ONNX model of each step that is no engine."""
        try:
            data = self.entry.read()
        except DamagedError as error:
            raise StoreError(f"{self.entry.path} is damaged: {error}.", "Ask again.") from None
        listed = enumerate(self.steps)
        return {number: data[slice(*step["bytes"])] for number, step in listed if "bytes" in step}


def _runner(step: Step) -> str:
    return "TensorRT" if step["is_engine"] else "onnxruntime"


def obstacle(request: Request) -> str | None:
    """Say why a request can't be split, if that is plain without a look at the model."""
    if KINDS[request.source.kind].produces != "onnx file":
        return "Only an ONNX file can be split."
    if request.is_choice:
        return "A split model can't have precision='best'."
    given = (name for name in _REFUSED if name in request.params.given())
    return next((f"A split model can't have the setting {name}." for name in given), None)


def may_help(error: EngineCacheError) -> bool:
    """Whether a build failed for what is in the graph.

    A split is kept and shared, so it must not rest on a busy machine or a broken installation.
    """
    if isinstance(error, ParamsError):
        return error.setting in ("shapes", "shape_values", "tf32")
    if isinstance(error, AccuracyError | TrialError):
        return error.code != OUT_OF_MEMORY
    return error.code in ("parser_rejected", "compiler_failed", "child_died")


def find(tiers: Tiers, request: Request | Whole, deadline: Deadline) -> Parts | None:
    """Return the parts if some tier has them all. It builds nothing."""
    if isinstance(request, Request) and obstacle(request):
        return None
    origin = "cache" if tiers.find("split", split_key(request.key).digest) else "remote"
    entry = tiers.fetch("split", split_key(request.key), request.label, deadline)
    return _parts(tiers, request, entry, origin, deadline) if entry else None


def is_settled(tiers: Tiers, request: Request, parts: Parts) -> bool:
    """Whether all is known that can be: a cache that may build uses no split that it could time."""
    can_time = request.target.runs_here and not tiers.settings.lookup_only
    if parts.entry.description["refusal"] or not can_time:
        return True
    if not parts.timing:
        return False
    timing = parts.timing.description
    is_recent = time.time() - timing["created"] < _SECOND_TIMING_SECONDS
    return bool(not timing["refusal"] or timing["is_second"] or is_recent)


def get(tiers: Tiers, request: Request, deadline: Deadline, obtain: Obtain) -> Parts:
    """Return the parts, built and tried, and timed if there is a GPU."""
    if problem := obstacle(request):
        raise ParamsError(problem, "Leave that out, or cut the model yourself with `outputs`.")
    key, stale = split_key(request.key), None
    parts = find(tiers, request, deadline)
    while not parts:
        if tiers.settings.lookup_only:
            raise CacheMissError(
                f"{tiers.folder.path} has no parts of {request.label}, and may not build them.",
                "Run `engine-cache warm` with split = true in its manifest.",
            )
        with tiers.turn("split", key, request.label, deadline, stale) as turn:
            turn.lease()
            with turn.serving():
                # One that has lost an engine is made again, since it holds no ONNX for those.
                if stale := turn.entry:
                    parts = _parts(tiers, request, stale, turn.origin, deadline)
                else:
                    parts = _build(tiers, request, turn, obtain)
    if is_settled(tiers, request, parts):
        return with_trials(parts, deadline)
    parts = replace(with_trials(replace(parts, timing=None), deadline), timing=parts.timing)
    with tiers.turn("choice", _timing_key(request), request.label, deadline, parts.timing) as turn:
        return replace(parts, timing=turn.entry or _time(tiers, request, parts, turn))


def with_trials(parts: Parts, deadline: Deadline) -> Parts:
    if parts.refusal:
        return parts
    return replace(parts, engines={n: tried(e, deadline) for n, e in parts.engines.items()})


def prepared(tiers: Tiers, request: Request) -> list[BuildParams]:
    """Return the parameters of what is stored for a request but for its ranges, newest first."""

    def rest(key: Key) -> dict[str, str]:
        return {n: part for n, part in key.parts.items() if n not in (*_RANGES, "split")}

    digest = request.key.parts.get("model", "")
    stored = [e for kind in ("engine", "split") for e in tiers.having(kind, "model", digest)]
    found = []
    for entry in sorted(stored, key=lambda entry: -entry.description["created"]):
        if rest(entry.key) == rest(request.key):
            given = entry.description["params"]
            found.append(replace(request.params, **{name: given.get(name) for name in _RANGES}))
    return found


def _timing_key(request: Request | Whole) -> Key:
    assert request.target.device
    key = split_key(request.key)
    return Key({**key.parts, "device": request.target.device.identity}, key.labels)


def _parts(
    tiers: Tiers, request: Request | Whole, entry: Entry, origin: str, deadline: Deadline
) -> Parts | None:
    def no_rebuild(*_: object) -> NoReturn:
        raise PlanRejectedError(
            f"The plan of a part of {request.label} can't be used.",
            f"Run `engine-cache remove {entry.description['key'][:12]}`, and ask again.",
        )

    engines, label = {}, request.label
    for number, step in enumerate(entry.description["steps"]):
        if step["is_engine"]:
            if not (stored := tiers.fetch("engine", Key(step["key"]), label, deadline)):
                return None
            bring_cases(tiers, stored, origin, deadline)
            params = replace(BuildParams(**step["params"]), gpu=request.params.gpu)
            engines[number] = engine_of(tiers, stored, origin, label, params, (), no_rebuild)
    is_timed = engines and request.target.runs_here
    timing = tiers.fetch("choice", _timing_key(request), label, deadline) if is_timed else None
    return Parts(entry, engines, timing, origin)


def _build(tiers: Tiers, request: Request, turn: Turn, obtain: Obtain) -> Parts | None:
    start, engines = time.monotonic(), dict[str, Engine]()
    log.info("Splitting %s", request.label)

    def builds(path: Path, params: BuildParams) -> None:
        with uncounted():
            engines[str(path)] = obtain(
                tiers, make_request(path, params, tiers.index), turn.deadline
            )

    found = _search(tiers, request, turn.scratch(), turn.deadline, builds)
    steps, data = [], bytearray()
    for step in found.get("steps", ()):
        stored = {
            name: step[name] for name in ("is_engine", "is_sized_by_data", "inputs", "outputs")
        }
        if step["is_engine"]:
            engine = engines[step["path"]]
            params = replace(engine.params, backend=request.target.backend).to_json()
            stored |= {"key": engine.manifest["parts"], "params": params}
        else:
            model = Path(step["path"]).read_bytes()
            stored["bytes"] = len(data), len(data) + len(model)
            data += model
        steps.append({**stored, "nodes": len(step["nodes"])})
    request.require_unchanged(tiers.index)
    entry = turn.publish_bytes(
        bytes(data),
        model=request.source.label,
        params=privacy.shown_params(request.params.to_json()),
        steps=steps,
        outputs=found.get("outputs"),
        assumed=found.get("assumed", {}),
        refusal=found.get("refusal"),
        seconds=time.monotonic() - start,
    )
    return _parts(tiers, request, entry, "built", turn.deadline)


def preview(
    rejected: Sequence[str], deadline: Deadline, tiers: Tiers, request: Request
) -> dict[str, Any]:
    """Say how a model would be split, and store nothing. `rejected` names nodes known to fail."""
    if problem := obstacle(request):
        return {"refusal": problem}
    with tempfile.TemporaryDirectory(prefix="engine-cache-check-") as work:
        found = _search(tiers, request, Path(work), deadline, None, rejected)
    shown = ("nodes", "inputs", "outputs", "profiles")
    steps = [{"runs_in": _runner(s), **{n: s[n] for n in shown}} for s in found.get("steps", ())]
    return {"steps": steps, "assumed": found["assumed"]} if steps else found


def _search(
    tiers: Tiers,
    request: Request,
    work: Path,
    deadline: Deadline,
    build: Callable[[Path, BuildParams], None] | None,
    rejected: Sequence[str] = (),
) -> dict[str, Any]:
    """Return "steps" whose engines all build, or a "refusal". With no `build`, check them."""
    with no_fork:
        from engine_cache.request.checking import check_model

    def faults(step: Step, searching: bool) -> Iterable[str]:
        path, params = Path(step["path"]), _params_of(step, request.params)
        try:
            if build:
                _build_part(build, step, params)
                return ()
        except (BuildError, ParamsError) as error:
            if not may_help(error):
                raise
            reasons.append(without_remedy(error))
            log.info("%s stays in onnxruntime, or some of it does: %s", path.name, reasons[-1])
            if error.setting == "tf32":
                return list(step["always_rounded"] or step["nodes"])
            if not searching or isinstance(error, AccuracyError | TrialError):
                return list(step["nodes"])
        report = check_model(tiers, path, params, deadline, _MOST_ATTEMPTS)
        if report and not build:
            return ()
        named = report._rejected_nodes() if searching else ()
        return [node for node in step["nodes"] if node in named] or list(step["nodes"])

    refused, reasons, name = set(rejected), list[str](), Path(request.label).stem[:50]
    for turn in range(_MOST_ROUNDS):
        found = _run(tiers, request, "write_parts", work, deadline, name=name, rejected=[*refused])
        if "refusal" in found:
            return {"refusal": " ".join([found["refusal"], *reasons[:1]])}
        engines = (step for step in found["steps"] if step["is_engine"])
        if not (new := {n for step in engines for n in faults(step, turn < _SEARCHING_ROUNDS)}):
            return found
        refused |= new
    return {"refusal": " ".join(["TensorRT refused each split that was tried.", *reasons[-1:]])}


def _build_part(
    build: Callable[[Path, BuildParams], None], step: Step, params: BuildParams
) -> None:
    """Avoid TF32 where numbers become sizes, such as how long a voice holds each sound."""
    path = Path(step["path"])
    if step["decides_sizes"] and params.tf32 and params.precision == "fp32":
        try:
            return build(path, replace(params, tf32=False))
        except ParamsError as error:
            if error.setting != "tf32":
                raise
            log.info("%s is built with TF32 after all: %s", path.name, without_remedy(error))
    return build(path, params)


def _params_of(step: Step, whole: BuildParams) -> BuildParams:
    rules = {p: to for p, to in whole.layer_precisions.items() if matching(p, step["layers"])}
    own = {**dict.fromkeys(_SPENT), "layer_precisions": rules, "profiles": step["profiles"]}
    return replace(whole, **own)


def _time(tiers: Tiers, request: Request, parts: Parts, turn: Turn) -> Entry:
    work, steps = turn.scratch(), parts.steps
    for number, model in parts.models().items():
        (path := work / f"{number}.onnx").write_bytes(model)
        steps[number] = {**steps[number], "path": str(path)}
    for number, engine in parts.engines.items():
        way = best.way_of(tiers, request, engine)
        steps[number] = {**steps[number], "path": str(engine.path), "way": way}
    timed = _run(tiers, request, "time_parts", work, turn.deadline, steps=steps)
    request.require_unchanged(tiers.index)
    return turn.publish_bytes(
        json.dumps(timed).encode(),
        model=request.source.label,
        refusal=timed.get("refusal"),
        is_second=parts.timing is not None,
    )


def _run(
    tiers: Tiers, request: Request, task: str, work: Path, deadline: Deadline, **arguments: Any
) -> dict[str, Any]:
    with no_fork:
        from engine_cache.process.launcher import run_in_child
        from engine_cache.request.miss import make_job
        from engine_cache.store.locks import build_slot

    payload = {"job": make_job(request, work, deadline.check).to_json(), **arguments}
    with build_slot(tiers.settings.max_builds, request.label, deadline.check):
        task = f"engine_cache.builder.splitting:{task}"
        return run_in_child(task, payload, work, label=request.label, check=deadline.check)
