"""Built-in and imported networks."""

import re
from dataclasses import asdict
from typing import Annotated, Literal

from fastapi import APIRouter, File, Response, UploadFile
from pydantic import Field, FiniteFloat, TypeAdapter, computed_field
from sqlalchemy import select

from cinevox_api import resources
from cinevox_api.resources import BackendDep
from cinevox_api.routes import downloads
from cinevox_api.routes.results import ResultResponse
from cinevox_api.uploads import sandbox
from cinevox_api.uploads.files import create_upload_directory, get_or_create_resource
from cinevox_api.uploads.text_fields import parse_json_field
from cinevox_science.features import registry
from cinevox_science.features.policy import RepositoryPolicy
from cinevox_science.features.spec import VGG16, FeatureSpec
from cinevox_science.formats.hashing import hash_file
from cinevox_services.backend import Backend
from cinevox_services.db.database import get_result_or_raise, is_valid_id
from cinevox_services.db.models import Result, generate_id
from cinevox_services.errors import RequestError
from cinevox_services.schemas.base import Json, Name, RequestModel
from cinevox_services.schemas.enums import UPLOADED_PREFIX, JobKind
from cinevox_services.storage.arrays import StagedObjects
from cinevox_services.storage.verification import repair_from_file

router = APIRouter(tags=["networks"])

_MEAN_ADAPTER = TypeAdapter(tuple[FiniteFloat, FiniteFloat, FiniteFloat])


class NetworkForm(RequestModel):
    """`channels` and `mean` override the defaults of a C3D checkpoint's layout."""

    file: UploadFile
    architecture: Name = Field(examples=["process-memory", "c3d"])
    channels: Literal["RGB", "BGR"] | None = Field(None, description="C3D channel order.")
    mean: str | None = Field(None, description="C3D input mean: a JSON list on a 0–255 scale.")


class NetworkResponse(ResultResponse):
    @computed_field  # type: ignore[prop-decorator]
    @property
    def architecture(self) -> str:
        return str(self.summary["architecture"])


def resolve_network_id(backend: Backend, name: str) -> str:
    """Return the id of the network `name`, and insert its row if it is built in.

    The id of a repository's model ends in its commit, so that it denotes fixed weights.
    """
    is_stored = _get_summary(backend, name) is not None
    if not (name.isprintable() and registry.is_registered(name)):
        # Planning has more specific errors for these prefixes.
        if is_stored or name.startswith((UPLOADED_PREFIX, "job_")):
            return name
        raise RequestError(
            f"There is no network with the id {name!r}; expected one of "
            f"{', '.join(registry.list_network_names())}, uploaded:NAME, or an id from /networks."
        )
    _get_policy(backend).check_name(name)
    id = name if is_stored else registry.pin_revision(name)
    add_built_in_network(backend, id)
    return id


def add_built_in_network(backend: Backend, id: str) -> None:
    """Check the built-in network `id` against the policy, and insert its row unless it exists."""
    if summary := _get_summary(backend, id):
        _get_policy(backend).check_spec(FeatureSpec.from_summary(summary))
        return
    # Loading a feature space imports torch, which takes seconds and is allowed only in the sandbox.
    spec = VGG16 if id == "vgg16" else sandbox.run_in_sandbox(registry.get_built_in_spec, id)
    _get_policy(backend).check_spec(spec)
    title = re.sub(r"(@[0-9a-f]{7})[0-9a-f]{33}$", r"\1", id)
    network = Result(id=id, kind=JobKind.NETWORK, title=title, summary=asdict(spec))
    network.details = {"built_in": True}
    with backend.database.begin_write() as session:
        session.merge(network)


def _get_summary(backend: Backend, id: str) -> Json | None:
    with backend.database.begin_read() as session:
        result = session.get(Result, id) if is_valid_id(id) else None
        return result.summary if result else None


def _get_policy(backend: Backend) -> RepositoryPolicy:
    return RepositoryPolicy(backend.settings.allowed_repositories, backend.settings.max_model_bytes)


@router.post("/networks", **resources.describe_upload_route(NetworkResponse))
def import_network(
    backend: BackendDep, form: Annotated[NetworkForm, File()], response: Response
) -> Result:
    """Import gate weights or a C3D checkpoint. Responds 200 if it is already stored."""
    with create_upload_directory(backend) as save_upload:
        file = save_upload(form.file)
        weights_path = file.path.with_name("weights")
        options = form.model_dump(include={"channels"}, exclude_none=True)
        if form.mean:
            options["mean"] = parse_json_field(_MEAN_ADAPTER, form.mean, "mean")
        spec, notes = sandbox.run_in_sandbox(
            registry.import_weights, form.architecture, file.path, options, weights_path
        )
        digest = hash_file(weights_path)

        def build_resource(staged: StagedObjects) -> Result:
            return Result(
                id=generate_id("network", digest),
                kind=JobKind.NETWORK,
                title=file.name,
                digest=digest,
                summary={**asdict(spec), "name": file.name},
                notes=notes,
                provenance={"inputs": {"file": file.sha256}},
                details={"weights": staged.move_file(weights_path)},
            )

        query = select(Result).filter_by(digest=digest)
        network, is_new = get_or_create_resource(backend, query, build_resource)
        if not is_new:
            response.status_code = 200
            repair_from_file(backend, network.id, network.details["weights"], weights_path)
        return network


@router.get("/networks/{id}/weights", response_class=downloads.DownloadResponse)
def get_weights(backend: BackendDep, id: str) -> Response:
    """A trained or imported network's weights, as safetensors."""
    with backend.database.begin_read() as session:
        network = get_result_or_raise(session, JobKind.NETWORK, id)
    if "weights" not in network.details:
        raise RequestError(f"{id} is built in; its weights are on Hugging Face.")
    key = network.details["weights"]
    downloads.verify_before_response(backend, [key])
    return downloads.build_download_response(backend.store.stream_object(key), f"{id}.safetensors")


resources.add_collection(router, "/networks", Result, NetworkResponse, kind=JobKind.NETWORK)
