"""A task's parameters, inputs, progress and output objects."""

import time
from pathlib import Path
from typing import Any

from sqlalchemy import select

from cinevox_science.geometry.space import Space
from cinevox_science.progress import Progress
from cinevox_services.db.database import get_or_raise
from cinevox_services.db.models import Job, JobDependency, Resource, Result
from cinevox_services.jobs.attempts import Attempt
from cinevox_services.jobs.scheduling import should_preempt
from cinevox_services.schemas.base import Json, StoredResult
from cinevox_services.storage.arrays import StagedObjects, StoredArray
from cinevox_workers.runtime.shutdown import is_shutting_down

_REPORT_INTERVAL_SECONDS = 0.5


class JobPreemptedError(Exception):
    """Raised after a checkpoint to requeue this job: another has priority, or the worker stops."""


class TaskContext:
    """`geometries` maps the spaces loaded so far to their stored form, so that results reuse it."""

    def __init__(self, attempt: Attempt, temporary_directory: Path) -> None:
        self.attempt, self.backend = attempt, attempt.backend
        prefix = f"jobs/{attempt.job_id}/{attempt.number}"
        self.staged_objects = StagedObjects(self.backend.store, prefix)
        self.geometries: dict[Space, Json] = {}
        self._temporary_directory = temporary_directory
        self._last_report_time = 0.0
        with self.backend.database.begin_read() as session:
            job = get_or_raise(session, Job, attempt.job_id)
            self.kind, self.parameters = job.kind, job.parameters
            self.checkpoint_state = job.checkpoint
            query = (
                select(Result).join(Job).join(JobDependency, JobDependency.dependency_id == Job.id)
            )
            self.dependencies = list(session.scalars(query.where(JobDependency.job_id == job.id)))

    def start_stage(self, name: str, start: float = 0.0, stop: float = 1.0) -> Progress:
        """Return the callback for a stage that takes the job's progress from `start` to `stop`."""

        def report_progress(fraction: float) -> None:
            if time.monotonic() - self._last_report_time > _REPORT_INTERVAL_SECONDS:
                self.attempt.report_progress(start + (stop - start) * fraction, name)
                self._last_report_time = time.monotonic()

        report_progress(0)
        return report_progress

    def save_checkpoint(self, state: Json) -> None:
        """Commit the staged objects. A later attempt finds `state` in `checkpoint_state`."""
        self.attempt.save_checkpoint(state, self.staged_objects)
        if is_shutting_down() or should_preempt(self.backend, self.attempt.job_id):
            raise JobPreemptedError

    def get_resource[T: Resource](self, table: type[T], id: str) -> T:
        with self.backend.database.begin_read() as session:
            return get_or_raise(session, table, id)

    def get_result[T: StoredResult](self, result_type: type[T], id: str) -> T:
        return result_type.from_row(self.get_resource(Result, id))

    def list_dependencies[T: StoredResult](self, result_type: type[T]) -> list[T]:
        return [result_type.from_row(r) for r in self.dependencies if r.kind == result_type.kind]

    def open_array(self, manifest: Json) -> StoredArray:
        return self.backend.open_array(manifest)

    def store_array(self, array: Any) -> Json:
        """Return the manifest of `array`, which is written to the store unless it is there."""
        is_stored = isinstance(array, StoredArray)
        return array.manifest if is_stored else self.staged_objects.put_array(array)

    def fetch_file(self, key: str) -> Path:
        """Return a stored object as a local file, which exists until the job ends."""
        return self.backend.store.fetch_file(key, self._temporary_directory)
