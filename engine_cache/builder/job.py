"""What the builder is asked to make."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from engine_cache.spec.file_params import functions_in
from engine_cache.spec.flavours import always_rounds_products
from engine_cache.spec.params import BuildParams
from engine_cache.spec.sources import KINDS, Kind, class_of
from engine_cache.spec.sources.functions import UserFunction
from engine_cache.spec.target import Target


@dataclass(frozen=True)
class Job:
    """One request, in a form that crosses to the child process as JSON."""

    source: dict[str, Any]  # a source's to_json()
    params: BuildParams  # samples that were in the caller's memory are files by now
    target: Target
    work: Path  # scratch space, removed afterwards
    statistics: Path | None = None  # read this file if it exists, else write it
    timing_cache: Path | None = None  # likewise

    @property
    def kind(self) -> Kind:
        return KINDS[self.source["kind"]]

    @property
    def has_samples(self) -> bool:
        return self.params.calibration is not None and self.params.calibration.has_samples

    @property
    def must_undo_tf32(self) -> bool:
        """Whether TF32 is not wanted, and TensorRT would use it all the same."""
        target = self.target
        is_unwanted = not self.params.tf32 or target.tf32_override == "0"
        return is_unwanted and always_rounds_products(target.backend, target.architecture)

    def functions(self) -> list[UserFunction]:
        """Return the user's code that the job runs, in the order of its key parts."""
        own = [class_of(self.source["kind"]).from_json(self.source)] if self.kind.runs_code else []
        return [*own, *functions_in(self.params.importers, self.params.metric).values()]

    def to_json(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "params": self.params.to_json(),
            "target": self.target.to_json(),
            "statistics": self.statistics and str(self.statistics),
            "timing_cache": self.timing_cache and str(self.timing_cache),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any], work: Path) -> Self:
        return cls(
            data["source"],
            BuildParams(**data["params"]),
            Target.from_json(data["target"]),
            work,
            data["statistics"] and Path(data["statistics"]),
            data["timing_cache"] and Path(data["timing_cache"]),
        )
