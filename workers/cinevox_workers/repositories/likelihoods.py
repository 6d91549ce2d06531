"""The voxels' likelihoods, which maps retain so that a group can estimate any region."""

from collections.abc import Mapping

from cinevox_science.maps.likelihood.posterior import Likelihoods
from cinevox_services.schemas.analyses.maps import StoredLikelihoods
from cinevox_workers.context import TaskContext


def store_likelihoods(
    context: TaskContext, likelihoods: Mapping[str, Likelihoods]
) -> StoredLikelihoods | None:
    if not likelihoods:
        return None
    return StoredLikelihoods(
        coordinates=context.store_array(next(iter(likelihoods.values())).coordinates),
        tables={
            name: (context.store_array(t.hypotheses), context.store_array(t.log_likelihoods))
            for name, t in likelihoods.items()
        },
    )


def load_likelihoods(
    context: TaskContext, stored: StoredLikelihoods | None, name: str
) -> dict[str, Likelihoods]:
    """Return those of the map `name`, or nothing if it was estimated otherwise."""
    if stored is None or name not in stored.tables:
        return {}
    manifests = *stored.tables[name], stored.coordinates
    return {name: Likelihoods(name, *(context.open_array(m).load() for m in manifests))}
