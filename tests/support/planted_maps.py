"""Maps with values at known anatomical positions, and stored results that contain them."""

import secrets

import nibabel as nib
import numpy as np
from matplotlib import colormaps
from nibabel.cifti2.cifti2_axes import BrainModelAxis, ParcelsAxis

from cinevox_science.figures.meshes import load_glasser_atlas, load_midthickness_points
from cinevox_science.formats.surfaces import convert_axis_to_space, convert_space_to_axis
from cinevox_science.geometry.space import LEFT, RIGHT, Space
from cinevox_services.db.models import Result
from cinevox_services.storage.arrays import StagedObjects
from tests.support.videos import generate_numbered_frames, write_video

MNI_SHAPE = (91, 109, 91)
MNI_AFFINE = np.array([[-2.0, 0, 0, 90], [0, 2, 0, -126], [0, 0, 2, -72], [0, 0, 0, 1]])
FILM_FRAME_RATE, FILM_ONSET_SECONDS, TEST_START_SECONDS = 5, 6, 14


def build_left_occipital_map(vertex_count):
    """Return both hemispheres, and the mask of the left one's vertices behind y = −70 mm."""
    is_occipital = load_midthickness_points(vertex_count, LEFT)[:, 1] < -70
    space = Space.from_meshes({LEFT: vertex_count, RIGHT: vertex_count})
    return space, np.r_[is_occipital, np.zeros(vertex_count, bool)]


def compute_ball_mask(center_mm, radius_mm):
    points = nib.affines.apply_affine(MNI_AFFINE, np.moveaxis(np.indices(MNI_SHAPE), 0, -1))
    return np.linalg.norm(points - center_mm, axis=-1) <= radius_mm


def build_grayordinate_space(subcortex_mask):
    """The HCP's 59,412 vertices, then the voxels of `subcortex_mask` as the left thalamus."""
    cortex_axis = convert_space_to_axis(load_glasser_atlas().space)
    subcortex_axis = BrainModelAxis.from_mask(subcortex_mask, "ThalamusLeft", MNI_AFFINE)
    return convert_axis_to_space(cortex_axis + subcortex_axis)


def build_parcel_space(names):
    """Return CIFTI parcels that are the regions `names` of HCP-MMP1.0."""
    atlas = load_glasser_atlas()
    axis = convert_space_to_axis(atlas.space)
    parcels = [(name, axis[atlas.labels == atlas.regions.index(name)]) for name in names]
    return convert_axis_to_space(ParcelsAxis.from_brain_models(parcels))


def match_color(pixels, colormap, fraction, min_brightness=0.55):
    """Return the mask of the uint8 `pixels` with the color at `fraction` of `colormap`. Surface
    shading multiplies a color by a brightness between `min_brightness` and 1."""
    pixels, color = pixels[..., :3] / 255, np.array(colormaps[colormap](float(fraction))[:3])
    brightness = (pixels @ color / (color @ color)).clip(min_brightness, 1)
    return np.abs(pixels - brightness[..., None] * color).max(-1) < 0.025


def compute_centroid(mask):
    """Return (x, y) as fractions of the image, from its bottom left corner."""
    row_indices, column_indices = np.nonzero(mask)
    return (column_indices.mean() + 0.5) / mask.shape[1], 1 - (row_indices.mean() + 0.5) / len(mask)


def create_film_evaluation(harness):
    """Evaluate a model of six voxels on a 50 s film whose frames show their own index."""
    client, rng = harness.client, np.random.default_rng(0)
    frames = generate_numbered_frames(50 * FILM_FRAME_RATE)
    film = client.upload_video(write_video(harness.directory / "numbered.mp4", frames))
    recordings, weights = [], rng.standard_normal((3, 6))
    for video in (client.create_stimulus("planted maps", 50), film):
        features = rng.standard_normal((50, 3))
        client.upload_features(features, video, "planted-maps", rate=1)
        signal = np.vstack([np.zeros((FILM_ONSET_SECONDS, 6)), features @ weights])
        responses = signal + 0.1 * rng.standard_normal(signal.shape)
        timing = {"video": video, "tr": 1, "onset": FILM_ONSET_SECONDS}
        recordings.append(client.upload_recording(responses, "planted", **timing))
    model = client.fit(
        recordings=recordings[:1], network="uploaded:planted-maps", hemodynamics="none"
    )
    span = {"recording": recordings[1], "start": TEST_START_SECONDS}
    return client.evaluate(model=model, recordings=[span])


def store_planted_result(harness, evaluation, space, arrays, **summary):
    """Store a copy of `evaluation` that has `space` and `arrays`, and return its id."""
    id = f"evaluation_{secrets.token_hex(8)}"
    staged = StagedObjects(harness.backend.store, f"jobs/{id}")
    manifests = {name: staged.put_array(np.float32(array)) for name, array in arrays.items()}
    geometry = space.to_stored(staged.put_array)
    with harness.backend.database.begin_write() as session:
        source = session.get_one(Result, evaluation.id)
        fields = {name: getattr(source, name) for name in ("kind", "title", "provenance", "naming")}
        fields |= {"summary": source.summary | summary, "arrays": manifests}
        session.add(Result(id=id, details=source.details | {"geometry": geometry}, **fields))
        staged.commit_objects(session, id)
    return id
