"""Job kinds, states and queues. The values are stored."""

from enum import StrEnum

UPLOADED_PREFIX = "uploaded:"
"""Starts the id of a feature space that users upload."""


class JobKind(StrEnum):
    """Also the kind of a job's result. Each value names a module in `schemas.analyses`,
    `cinevox_api.analyses` and `cinevox_workers.tasks`. Reports describe results in this order."""

    NETWORK = "network"
    FEATURES = "features"
    BASIS = "basis"
    GATES = "gates"
    ALIGNMENT = "alignment"
    MODEL = "model"
    PREDICTION = "prediction"
    EXPERIMENT = "experiment"
    EVALUATION = "evaluation"
    CROSS_VALIDATION = "cross_validation"
    COMPARISON = "comparison"
    MAPS = "maps"
    TUNING = "tuning"
    GROUP = "group"
    DECODING = "decoding"
    DESIGN = "design"


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


ACTIVE_STATES = (JobState.QUEUED, JobState.RUNNING)


class Queue(StrEnum):
    NETWORK = "network"
    COMPUTE = "algebra"
