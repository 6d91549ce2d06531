"""Resolve an events table's `stim_file` to an uploaded video."""

from pathlib import PureWindowsPath
from unicodedata import normalize

from sqlalchemy import select, union
from sqlalchemy.orm import Session

from cinevox_services.db.database import Database, get_or_raise
from cinevox_services.db.models import Video, VideoAlias
from cinevox_services.errors import RequestError

_MAX_PATH_DEPTH = 32


def add_video_alias(database: Database, video: Video, name: str) -> None:
    """Let `stim_file` refer to `video` by `name` too."""
    if name == video.name:
        return
    with database.begin_read() as session:
        if session.get(VideoAlias, (name, video.id)):
            return
    with database.begin_write() as session:
        session.merge(VideoAlias(name=name, video_id=get_or_raise(session, Video, video.id).id))


def find_video_id(session: Session, stim_file: str) -> str:
    """Match an id, or else the longest suffix of the path under which a video was uploaded."""
    if not stim_file.isprintable():
        raise RequestError(f"The events table names {stim_file!r}, which is not a valid file name.")
    path = PureWindowsPath(stim_file)
    parts = path.parts[-_MAX_PATH_DEPTH:]
    suffixes = ["/".join(parts[-depth:]) for depth in range(1, len(parts) + 1)]
    # macOS stores accented file names in decomposed form.
    names = {normalize(form, suffix) for suffix in suffixes for form in ("NFC", "NFD")}
    names.update(suffixes)
    query = union(
        select(Video.name, Video.id).where(Video.name.in_(names) | (Video.id == stim_file)),
        select(VideoAlias.name, VideoAlias.video_id).where(VideoAlias.name.in_(names)),
    )
    matches = session.execute(query).all()
    if any(id == stim_file for _, id in matches):
        return stim_file
    if not matches:
        raise RequestError(
            f"The events table names {stim_file}, but no video is called {path.name}. "
            "Upload it first, or put its id in `stim_file`."
        )
    max_depth = max(name.count("/") for name, _ in matches)
    video_ids = sorted({id for name, id in matches if name.count("/") == max_depth})
    if len(video_ids) > 1:
        raise RequestError(
            f"Several videos are called {suffixes[max_depth]}: {', '.join(video_ids[:5])}. Put the "
            "id of the intended one in `stim_file`."
        )
    return str(video_ids[0])
