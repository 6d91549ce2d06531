"""The life cycle of a fit of many recordings, through the routes and with no worker process."""

from contextlib import contextmanager, nullcontext

import numpy as np
from fastapi import BackgroundTasks, Response
from sqlalchemy import insert, literal, select, text, update

from cinevox_api.resources import delete_and_clean_up
from cinevox_api.routes import analyses
from cinevox_api.routes.jobs import cancel_job
from cinevox_api.routes.networks import add_built_in_network
from cinevox_science.geometry.space import Space
from cinevox_services.db.database import get_or_raise
from cinevox_services.db.models import Blob, Job, Recording, Reference, Result, Video, generate_id
from cinevox_services.deletion import evict_cached_results
from cinevox_services.jobs.attempts import Attempt
from cinevox_services.jobs.dispatch import publish_ready_jobs
from cinevox_services.storage.arrays import StagedObjects

_SPACE = Space("array", (3,), np.arange(3)).to_description()
(post_model,) = (route.endpoint for route in analyses.router.routes if route.path == "/models")


class LargeFit:
    """`recording_count` recordings with one distinct video each, and a network."""

    def __init__(self, backend, recording_count, **options):
        self.backend = backend
        self.network_id = generate_id("network")
        videos = [_build_video() for _ in range(recording_count)]
        recordings = [_build_recording(video) for video in videos]
        add_built_in_network(backend, "vgg16")
        with backend.database.begin_write() as session:
            summary = session.get(Result, "vgg16").summary
            session.add(Result(id=self.network_id, kind="network", title="", summary=summary))
            session.execute(insert(Video), videos)
            session.execute(insert(Recording), recordings)
        self.request = post_model.__annotations__["request"](
            recordings=[row["id"] for row in recordings], network=self.network_id, **options
        )

    def submit_job(self):
        return post_model(self.backend, self.request, b"{}", Response(), BackgroundTasks()).id

    def get_queued_ids(self, kind):
        with self.backend.database.begin_read() as session:
            return session.scalars(select(Job.id).filter_by(kind=kind, state="queued")).all()

    def complete_job(self, job_id, kind, retained_result_ids=()):
        result = Result(id=generate_id(kind), kind=kind, title="", summary={})
        Attempt.claim_job(self.backend, job_id).record_success(
            result, StagedObjects(self.backend.store, ""), retained_result_ids
        )
        return result.id

    def complete_extractions(self):
        """Write the rows that the workers would, in one transaction."""
        job_ids = self.get_queued_ids("features")
        results = [
            {"id": f"of_{job_id}", "kind": "features", "title": "", "summary": {}}
            for job_id in job_ids
        ]
        is_queued = (Job.kind == "features") & (Job.state == "queued")
        result_id = literal("of_") + Job.id
        with self.backend.database.begin_write() as session:
            session.execute(insert(Result), results)
            blobs = select(literal("jobs/") + Job.id, result_id, literal(1)).where(is_queued)
            session.execute(insert(Blob).from_select(["key", "owner", "size"], blobs))
            references = update(Reference).where(Reference.dependent_id.in_(job_ids))
            session.execute(references.values(dependent_id=literal("of_") + Reference.dependent_id))
            jobs = update(Job).where(is_queued)
            session.execute(jobs.values(state="succeeded", progress=1, result=result_id))

    def delete_result(self, result_id):
        delete_and_clean_up(self.backend, lambda session: get_or_raise(session, Result, result_id))

    def run_life_cycle(self, measure):
        """Run each operation inside the context manager `measure(operation_name)`."""
        with measure("plan"):
            job_id = self.submit_job()
        with measure("publish"):
            publish_ready_jobs(self.backend)
        with measure("cancel"):
            cancel_job(self.backend, job_id)
        self.submit_job()
        with measure("fail"):
            Attempt.claim_job(self.backend, self.get_queued_ids("features")[0]).record_failure(
                "Corrupt video."
            )
        job_id = self.submit_job()
        self.complete_extractions()
        with measure("evict nothing"), self.backend.database.begin_write() as session:
            assert evict_cached_results(session, max_bytes=0) == []
        with measure("complete"):
            basis_ids = [
                self.complete_job(basis_job_id, "basis")
                for basis_job_id in self.get_queued_ids("basis")
            ]
            model_id = self.complete_job(job_id, "model", basis_ids)
        with measure("delete the model"):
            self.delete_result(model_id)
        with measure("plan on cached features"):
            job_id = self.submit_job()
        cancel_job(self.backend, job_id)
        with measure("evict half"), self.backend.database.begin_write() as session:
            half_count = len(self.request.recordings) // 2
            assert len(evict_cached_results(session, half_count)) == half_count
        with measure("delete the network"):
            self.delete_result(self.network_id)


def train_query_planner(backend):
    """Give Postgres the statistics and the cached plans of a deployment with few rows."""
    LargeFit(backend, 2).run_life_cycle(nullcontext)
    with backend.database.begin_write() as session:
        session.execute(text("ANALYZE"))
    for _ in range(4):
        LargeFit(backend, 2).run_life_cycle(nullcontext)


@contextmanager
def observe_write_transactions(database, observe):
    """Run each write transaction, with its commit, inside the context manager `observe()`."""
    write = database.begin_write

    @contextmanager
    def observed_write():
        with observe(), write() as session:
            yield session

    database.begin_write = observed_write
    try:
        yield
    finally:
        del database.begin_write


def _build_video():
    video_id = generate_id("video")
    metadata = {"duration": 20.0, "width": 32, "height": 32, "frame_rate": 1.0}
    return {
        "id": video_id,
        "name": f"{video_id}.mp4",
        "sha256": video_id,
        "object_key": "absent",
        **metadata,
    }


def _build_recording(video):
    return {
        **dict.fromkeys(("id", "key", "name", "sha256"), generate_id("recording")),
        **{"subject": "s", "tr": 1.0, "skip": 0, "start_time": 0.0, "volumes": 20, "voxels": 3},
        **{"sources": {}, "given": {}, "arrays": {}, "notes": []},
        "events": [{"video": video["id"], "onset": 0.0, "start": 0.0, "duration": 20.0}],
        "space": _SPACE,
    }
