"""Source files with pinned checksums, and the downloader that verifies and caches them."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import httpx

DEFAULT_BASE_URL = "https://raw.githubusercontent.com"
TIMEOUT_SECONDS = 30


class SourceError(Exception):
    """A source file is unavailable or has an unexpected checksum."""


@dataclass(frozen=True)
class SourceFile:
    path: str  # Relative to the root of the repository or package.
    sha256: str


@dataclass(frozen=True)
class Repository:
    name: str  # OWNER/NAME on GitHub.
    commit: str


@dataclass(frozen=True)
class Package:
    name: str  # The import name of an installed dependency.


@dataclass(frozen=True)
class Source:
    origin: Repository | Package
    credit: str
    license: str
    files: dict[str, SourceFile]  # The keys are the names that the converter receives.


@dataclass(frozen=True)
class DataSet:
    name: str
    # Receives the contents of all source files by name, and an empty output directory.
    convert: Callable[[dict[str, bytes], Path], None]
    sources: list[Source]


def compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def verify_checksum(content: bytes, expected_sha256: str, location: str) -> None:
    if (actual_sha256 := compute_sha256(content)) != expected_sha256:
        raise SourceError(
            f"Checksum mismatch for {location}: expected SHA-256 {expected_sha256}, "
            f"got {actual_sha256} ({len(content):,} bytes)."
        )


@dataclass(frozen=True)
class Downloader:
    base_url: str
    cache_directory: Path

    def read_file(self, origin: Repository | Package, file: SourceFile) -> bytes:
        """Return the verified content of `file`, or raise `SourceError`."""
        if isinstance(origin, Repository):
            url = f"{self.base_url.rstrip('/')}/{origin.name}/{origin.commit}/{file.path}"
            return self._download_file(url, file.sha256)
        path = files(origin.name) / file.path
        content = path.read_bytes()
        verify_checksum(content, file.sha256, str(path))
        return content

    def _download_file(self, url: str, sha256: str) -> bytes:
        cache_path = self.cache_directory / sha256
        # An interrupted write leaves a cache entry with another checksum, which is replaced.
        if cache_path.is_file() and compute_sha256(content := cache_path.read_bytes()) == sha256:
            return content
        try:
            response = httpx.get(url, follow_redirects=True, timeout=TIMEOUT_SECONDS)
        except (httpx.RequestError, httpx.InvalidURL) as error:
            raise SourceError(
                f"Cannot download {url}: {type(error).__name__}: {error}. "
                "Check the network connection, or pass `--mirror BASE_URL`."
            ) from error
        if not response.is_success:
            raise SourceError(f"Cannot download {url}: HTTP status {response.status_code}.")
        verify_checksum(response.content, sha256, url)
        self.cache_directory.mkdir(parents=True, exist_ok=True)
        cache_path.write_bytes(response.content)
        return response.content
