"""Cross-validation, on the library's objects."""

from dataclasses import dataclass, fields

from cinevox_science.analyses.alignment import Alignment
from cinevox_science.analyses.cross_validation import (
    CrossValidation,
    FitOptions,
    cross_validate_model,
)
from cinevox_science.analyses.result import Groups
from cinevox_science.geometry.regions import Atlas
from cinevox_science.library.model import (
    EncodingModel,
    Features,
    Recordings,
    describe_spaces,
    to_list,
    to_spaces,
)
from cinevox_science.library.videos import VideoIndex, bind_videos
from cinevox_science.progress import Progress, ignore_progress
from cinevox_science.statistics.evaluation import NullMethod
from cinevox_science.timing.splits import DEFAULT_MAX_FOLD_COUNT


@dataclass(frozen=True, kw_only=True, repr=False)
class IndexedCrossValidation(CrossValidation):
    """`videos` and `signatures` are as in `ModelState`."""

    videos: VideoIndex
    signatures: dict[str, str]


def cross_validate(
    model: EncodingModel,
    features: Features,
    recordings: Recordings,
    *,
    pool: Recordings = (),
    alignment: Alignment | None = None,
    max_folds: int = DEFAULT_MAX_FOLD_COUNT,
    atlas: Atlas | None = None,
    groups: Groups = None,
    null_method: NullMethod = "phase",
    unique_variance: bool = False,
    progress: Progress = ignore_progress,
) -> IndexedCrossValidation:
    """Score one subject's `recordings`, holding out each run, video or block in turn.

    `model` supplies the options, and is not changed. Adjacent runs share a fold if there are more
    than `max_folds`. The other arguments are those of `EncodingModel.fit` and `evaluate`.
    """
    options = FitOptions(
        candidates=model.list_candidates(),
        **{f.name: getattr(model, f.name) for f in fields(FitOptions) if f.name != "candidates"},
    )
    index, spaces, recordings = VideoIndex(), to_spaces(features), to_list(recordings)
    bound_spaces, bound, alignment = bind_videos(
        index, spaces, recordings + to_list(pool), alignment, is_training=True
    )
    result = cross_validate_model(
        bound_spaces,
        bound[: len(recordings)],
        options,
        pool=bound[len(recordings) :],
        alignment=alignment,
        max_fold_count=max_folds,
        atlas=atlas,
        groups=groups,
        null_method=null_method,
        unique_variance=unique_variance,
        progress=progress,
    )
    values = {field.name: getattr(result, field.name) for field in fields(result)}
    return IndexedCrossValidation(**values, videos=index, signatures=describe_spaces(spaces))
