from cinevox_science.formats import video
from cinevox_science.formats.limits import Limits
from cinevox_services.settings import Settings


def test_default_limits_equal_library_defaults():
    """The two packages may not import each other, so each declares these defaults."""
    settings = Settings()
    assert Limits(settings.max_voxels, settings.max_volumes, settings.max_upload_bytes) == Limits()
    assert settings.max_pixels == video.MAX_PIXEL_COUNT
    assert settings.max_video_seconds == video.MAX_SECONDS
