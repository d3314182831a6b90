"""What a miss keeps beside a new engine: its recorded outputs, and the outcome of its trial."""

from pathlib import Path
from typing import Any

from engine_cache.errors import TrialError
from engine_cache.request.request import Request
from engine_cache.request.trial import verdicts
from engine_cache.request.trial.attempts import Result
from engine_cache.request.trial.verdicts import Ground
from engine_cache.spec.deadline import Deadline
from engine_cache.store import digests
from engine_cache.store.entries import FILES
from engine_cache.store.tiers import Tiers
from engine_cache.store.turn import Turn


def require_not_refused(tiers: Tiers, request: Request, deadline: Deadline) -> None:
    if device := request.target.device:
        ground = Ground(request.target.backend, device)
        ground.require_not_refused(tiers, request.key.digest, deadline)


def keep(tiers: Tiers, request: Request, turn: Turn, plan: Path, details: dict[str, Any]) -> None:
    """Publish them ahead of the engine, so that whoever finds it finds them. Raises TrialError."""
    engine = turn.key.digest
    details.pop("graph", None)
    result: Result | None = details.pop("trial", None)
    ground = request.target.device and Ground(request.target.backend, request.target.device)
    if result and ground and not result.verdict.passed:
        with tiers.replacing("verdict", ground.refusal_key(engine)) as refusal:
            if refusal:
                verdicts.publish(refusal, result.verdict)
        raise TrialError(result.verdict.problem)
    if not (result or "cases" in details):
        return
    checksum = details["checksum"] = digests.checksum_of(plan)
    cases = verdicts.cases_key(checksum, engine) if "cases" in details else None
    if cases:
        with tiers.replacing("cases", cases) as own:
            if own:
                pinned = own.publish(plan.with_name(FILES["cases"]), {})
                turn.resources.callback(lambda: pinned)  # held until the engine holds it
    if result and ground:
        # Their uploads wait until the engine's turn ends, and so delay no other worker.
        key = ground.verdict_key(checksum, cases)
        if own := turn.resources.enter_context(tiers.replacing("verdict", key)):
            verdicts.keep(tiers, own, ground, checksum, result.verdict, result.kernels)
        result.verdict.log(request.label)
