"""Prometheus metrics. They are read from the database, so all gateways report the same values."""

from collections.abc import Iterator
from functools import partial

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from prometheus_client.core import GaugeHistogramMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import case, func, select
from sqlalchemy.orm import Session

from cinevox_api.resources import BackendDep
from cinevox_services.db.clock import CurrentTime
from cinevox_services.db.models import Blob, Job
from cinevox_services.jobs.dispatch import is_ready
from cinevox_services.jobs.recovery import list_active_workers
from cinevox_services.schemas.enums import JobState, Queue

router = APIRouter(tags=["status"])

_DURATION_BUCKET_SECONDS = (1, 10, 60, 600, 3600, 36000)


@router.get("/metrics", response_class=PlainTextResponse, name="metrics")
def get_metrics(backend: BackendDep) -> bytes:
    with backend.database.begin_read() as session:
        return generate_latest(_DatabaseCollector(session))


class _DatabaseCollector(Collector):
    def __init__(self, session: Session) -> None:
        self._session = session

    def collect(self) -> Iterator[Metric]:
        yield from _collect_queue_metrics(self._session)
        yield _collect_worker_devices(self._session)
        yield from _collect_job_counts(self._session)
        yield _collect_job_durations(self._session)
        stored_bytes = self._session.scalar(select(func.sum(Blob.size))) or 0
        yield GaugeMetricFamily("cinevox_stored_bytes", "Size of all objects", float(stored_bytes))


def _collect_queue_metrics(session: Session) -> Iterator[Metric]:
    create_gauge = partial(GaugeMetricFamily, labels=["queue"])
    depth = create_gauge("cinevox_queue_depth", "Ready jobs that no worker has claimed")
    age = create_gauge("cinevox_queue_age_seconds", "Age of the oldest ready job")
    worker_counts = create_gauge("cinevox_workers", "Active workers")
    workers = list_active_workers(session)
    query = select(func.count(), CurrentTime() - func.min(Job.created_at)).where(is_ready())
    for queue in Queue:
        job_count, max_age_seconds = session.execute(query.where(Job.queue == queue)).one()
        depth.add_metric([queue], job_count)
        age.add_metric([queue], max_age_seconds or 0)
        worker_counts.add_metric([queue], sum(queue in worker.queues for worker in workers))
    yield from (depth, age, worker_counts)


def _collect_worker_devices(session: Session) -> Metric:
    labels = ["worker", "host", "device"]
    devices = GaugeMetricFamily("cinevox_worker_info", "1 for each active worker", labels=labels)
    for worker in list_active_workers(session):
        devices.add_metric([worker.id, worker.host or "", worker.device or ""], 1)
    return devices


def _collect_job_counts(session: Session) -> Iterator[Metric]:
    jobs = GaugeMetricFamily("cinevox_jobs", "Jobs in the job table", labels=["kind", "state"])
    crashes = GaugeMetricFamily("cinevox_job_crashes", "Crashes of jobs", labels=["kind", "state"])
    query = select(Job.kind, Job.state, func.count(), func.sum(Job.crash_count))
    for kind, state, job_count, crash_count in session.execute(query.group_by(Job.kind, Job.state)):
        jobs.add_metric([kind, state], job_count)
        crashes.add_metric([kind, state], crash_count)
    yield from (jobs, crashes)


def _collect_job_durations(session: Session) -> Metric:
    histogram = GaugeHistogramMetricFamily(
        "cinevox_job_duration_seconds", "From first start to success", labels=["kind"]
    )
    duration = Job.finished_at - Job.started_at
    buckets = [func.count(case((duration <= bound, 1))) for bound in _DURATION_BUCKET_SECONDS]
    bounds = [*map(str, _DURATION_BUCKET_SECONDS), "+Inf"]
    query = select(Job.kind, func.sum(duration), *buckets, func.count()).group_by(Job.kind)
    for kind, total_seconds, *counts in session.execute(query.filter_by(state=JobState.SUCCEEDED)):
        histogram.add_metric([kind], list(zip(bounds, counts, strict=True)), total_seconds)
    return histogram
