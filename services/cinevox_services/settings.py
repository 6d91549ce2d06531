"""Settings, read from CINEVOX_* environment variables."""

import sys
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit
from urllib.request import url2pathname

from pydantic import BeforeValidator, Field, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from cinevox_services.runtime.permissions import create_private_directory, restrict_to_owner
from cinevox_services.schemas.enums import Queue

_SPLIT_LIST = BeforeValidator(
    lambda value: value.replace(",", " ").split() if isinstance(value, str) else value
)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="CINEVOX_", env_ignore_empty=True, hide_input_in_errors=True
    )

    data: Path = Path("~/.cinevox")
    database_url: str = ""
    store_url: str = ""
    broker_url: str = ""
    api_key: SecretStr | None = Field(None, min_length=16)
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=1, le=65535)

    allowed_origins: Annotated[list[str], NoDecode, _SPLIT_LIST] = []
    queues: Annotated[list[Queue], NoDecode, _SPLIT_LIST] = Field(list(Queue), min_length=1)

    checkpoint_seconds: float = Field(15, ge=0)
    max_cache_bytes: int = Field(50 * 10**9, ge=0)
    tidy_seconds: float = Field(300, gt=0)
    lease_seconds: float = Field(30, gt=0)
    shutdown_seconds: float = Field(10, ge=0)
    idle_seconds: float = Field(60, ge=0)
    orphan_grace_seconds: float = Field(3600, ge=0)
    upload_expiry_days: int = Field(1, ge=1, le=365)

    max_upload_bytes: int = 50 * 10**9
    max_pixels: int = 8192 * 4320
    max_video_seconds: float = 6 * 3600
    max_voxels: int = 2_000_000
    max_volumes: int = 50_000
    max_request_videos: int = 20_000
    max_queued_requests: int = 10_000
    max_training_seconds: int = 50_000
    max_local_copy_bytes: int = Field(30 * 10**9, ge=0)

    allowed_repositories: Annotated[list[str], NoDecode, _SPLIT_LIST] = ["*"]
    max_model_bytes: int = Field(5 * 10**9, ge=0)

    @model_validator(mode="after")
    def _apply_embedded_defaults(self) -> Self:
        self.data = self.data.expanduser().resolve()
        self.database_url = self.database_url or f"sqlite:///{self.data / 'catalog.db'}"
        self.store_url = self.store_url or (self.data / "objects").as_uri()
        self.broker_url = self.broker_url or f"sqla+sqlite:///{self.queue_file}"
        return self

    @property
    def queue_file(self) -> Path:
        return self.data / "queue.db"

    @property
    def temporary_directory(self) -> Path:
        """The root of temporary files. It is on the data's disk, because /tmp may be small."""
        return self.data / "spool"

    def create_directories(self) -> None:
        """Create the directories with owner-only access. An existing `data` keeps its mode."""
        self.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        create_private_directory(self.temporary_directory)
        # These may remain from a start with other URLs.
        for name in ("objects", "copies", "catalog.db", self.queue_file.name):
            restrict_to_owner(self.data / name)
        if store_directory := get_store_directory(self.store_url):
            self._create_store_directory(store_directory)
        else:
            create_private_directory(self.data / "copies")

    def _create_store_directory(self, root: Path) -> None:
        if root == self.data / "objects" or not root.exists():
            create_private_directory(root)
        elif root.stat().st_mode & 0o077:
            # The user created `root`. The store deletes an empty prefix and recreates it with the
            # default mode, so a subdirectory prevents each prefix from becoming empty.
            for prefix in ("jobs", "uploads"):
                create_private_directory(root / prefix)
                (root / prefix / ".keep").mkdir(exist_ok=True)


def get_store_directory(url: str) -> Path | None:
    """Return the directory of a file:// `url`, or None for S3."""
    return Path(url2pathname(urlsplit(url).path)) if url.startswith("file:") else None


def load_settings_or_exit() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        messages = {str(issue["loc"][0]).upper(): issue["msg"] for issue in error.errors()}
        sys.exit("; ".join(f"CINEVOX_{name}: {message}" for name, message in messages.items()))
