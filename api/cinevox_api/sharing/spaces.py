"""Resolution of a model file's feature spaces to this server's networks and uploads."""

from pathlib import Path

from fastapi import Response, UploadFile
from pydantic import TypeAdapter, ValidationError
from sqlalchemy import select

from cinevox_api.analyses.features import resolve_network_options
from cinevox_api.analyses.network import get_network_spec
from cinevox_api.analyses.resolver import InputResolver
from cinevox_api.routes import networks
from cinevox_science.features.layout import RESAMPLED_RATE
from cinevox_science.features.origin import FeatureOrigin
from cinevox_science.sharing.records import SpaceRecord
from cinevox_science.sharing.tensor_file import iter_tensor_blocks, read_metadata
from cinevox_services.backend import Backend
from cinevox_services.db.models import Result
from cinevox_services.errors import RequestError
from cinevox_services.jobs.versions import get_current_version
from cinevox_services.runtime.temporary_directories import create_temporary_directory
from cinevox_services.schemas.enums import UPLOADED_PREFIX, JobKind
from cinevox_services.schemas.options import ExtractionOptions, NetworkOptions, StoredLayout
from cinevox_services.schemas.uploads import FeatureName

_UPLOADED_LAYER = "features"


def resolve_space(backend: Backend, label: str, space: SpaceRecord) -> ExtractionOptions:
    """Return the options that reproduce `space` here. Weights that it includes are stored."""
    if (origin := space.extractor) is None:
        return _resolve_uploaded_space(label, space)
    if not 1 <= origin.decoding_version <= (version := get_current_version(JobKind.FEATURES)):
        raise RequestError(
            f"The model decodes video with version {origin.decoding_version}, but this server "
            f"supports 1 to {version}. Upgrade it."
        )
    network_id = _resolve_network(backend, origin, space)
    expected = NetworkOptions.from_attributes(
        origin, network=network_id, layers=list(space.unit_counts)
    )
    with backend.database.begin_read() as session:
        inputs = InputResolver(session, backend.settings)
        options = resolve_network_options(inputs, expected, origin.decoding_version)
        spec = get_network_spec(inputs, network_id)
    actual = dict(NetworkOptions.from_attributes(options))
    actual |= {"name": spec.name, "rate": spec.rate, "offset": spec.get_row_offset(origin.sampling)}
    stored = dict(expected) | {"name": origin.network, "rate": space.rate, "offset": space.offset}
    for key, value in stored.items():
        if actual[key] != value:
            raise RequestError(
                f"The model's {origin.network} has the {key} {value!r}, but this server's has "
                f"{actual[key]!r}."
            )
    return options


def _resolve_network(backend: Backend, origin: FeatureOrigin, space: SpaceRecord) -> str:
    if not origin.weights_sha256:
        return networks.resolve_network_id(backend, origin.network)
    with backend.database.begin_read() as session:
        if id := session.scalar(select(Result.id).filter_by(digest=origin.weights_sha256)):
            return id
    if space.weights is None:
        raise RequestError(
            f"The file lacks the weights of {origin.network} (SHA-256 {origin.weights_sha256}). "
            "Send them to /networks first."
        )
    with create_temporary_directory(backend.settings) as directory:
        with (path := Path(directory, "weights")).open("wb") as file:
            file.writelines(block.tobytes() for block in iter_tensor_blocks(space.weights))
        # /networks also takes pickles, which a model file must not contain.
        read_metadata(path)
        with path.open("rb") as content:
            upload = UploadFile(content, filename=f"{origin.network} {origin.weights_sha256[:8]}")
            form = networks.NetworkForm(
                file=upload, architecture=origin.network, channels=None, mean=None
            )
            return networks.import_network(backend, form, Response()).id


def _resolve_uploaded_space(label: str, space: SpaceRecord) -> ExtractionOptions:
    name = space.upload_name or label or _UPLOADED_LAYER
    causes = {
        f"has the layers {list(space.unit_counts)}": list(space.unit_counts) != [_UPLOADED_LAYER],
        "has a baseline other than zero": not space.has_zero_baseline,
        f"has rate={space.rate:g} and offset={space.offset:g}": (
            space.rate > RESAMPLED_RATE or space.offset not in (0, 0.5 / space.rate)
        ),
    }
    if cause := next(filter(causes.get, causes), None):
        raise RequestError(
            f"The feature space {name!r} {cause}, which an upload cannot reproduce. Use the model "
            "in the library, or fit it on the output of `load_features`."
        )
    try:
        TypeAdapter(FeatureName).validate_python(name)
    except ValidationError as error:
        raise RequestError(
            f"The label {name!r} is not a valid NAME for uploaded:NAME: up to 80 ASCII letters, "
            "digits, spaces and `_.+-`."
        ) from error
    return ExtractionOptions(
        network=UPLOADED_PREFIX + name,
        layers=[_UPLOADED_LAYER],
        sampling="point",
        features_version=get_current_version(JobKind.FEATURES),
        uploaded=StoredLayout.from_attributes(space.layout),
    )
