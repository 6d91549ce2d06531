"""The coordinates of a result's voxels."""

import io

import numpy as np
from fastapi import APIRouter, Response

from cinevox_api.download_names import build_filename
from cinevox_api.resources import BackendDep, load_result
from cinevox_api.routes import downloads
from cinevox_api.routes.figures import load_space
from cinevox_science.formats.voxel_coordinates import compute_voxel_coordinates
from cinevox_services.errors import RequestError

router = APIRouter(tags=["results"])


@router.get("/results/{id}/coordinates", response_class=downloads.DownloadResponse)
def get_coordinates(backend: BackendDep, id: str) -> Response:
    """Each voxel's parcel, structure and vertex, or indices and millimeters, as .npz."""
    result = load_result(backend, id)
    if "geometry" not in result.details:
        raise RequestError(f"{id} has no geometry.")
    coordinates = compute_voxel_coordinates(load_space(backend, result.details["geometry"]))
    np.savez_compressed(buffer := io.BytesIO(), allow_pickle=False, **coordinates)
    filename = build_filename(result, "coordinates.npz")
    return downloads.build_download_response(iter([buffer.getvalue()]), filename)
