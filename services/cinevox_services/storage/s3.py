"""The S3 client, and downloads that resume after a connection error."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import obstore
from obstore.exceptions import GenericError
from obstore.store import ObjectStore, S3Store

from cinevox_services.storage.checksums import CHUNK_BYTES, ObjectRecord

# Includes the response body. A download that exceeds it continues in a new request.
REQUEST_TIMEOUT = timedelta(minutes=10)
# After a longer outage the job is requeued, which frees the worker.
RETRY_TIMEOUT = timedelta(seconds=5)
# obstore discards an incomplete chunk on an error, so this is the smallest unit of progress.
_RECEIVE_BYTES = 2**16


def create_client(url: str) -> S3Store:
    """`url` is s3://[KEY:SECRET@]BUCKET[/PREFIX][?endpoint=URL&region=NAME]."""
    parts = urlsplit(url)
    if parts.scheme != "s3":
        raise ValueError(f"CINEVOX_STORE_URL has the scheme {parts.scheme!r}; expected file or s3.")
    config: Any = dict(parse_qsl(parts.query))
    if parts.username and parts.password:
        config["access_key_id"] = unquote(parts.username)
        config["secret_access_key"] = unquote(parts.password)
    return S3Store(
        parts.hostname,
        prefix=parts.path.strip("/") or None,
        config=config,
        client_options={
            "allow_http": config.get("endpoint", "").startswith("http:"),
            "timeout": REQUEST_TIMEOUT,
            "read_timeout": "60s",
        },
        retry_config={"retry_timeout": RETRY_TIMEOUT},
    )


def iter_object_chunks(
    client: ObjectStore, record: ObjectRecord, start: int, stop: int
) -> Iterator[memoryview]:
    """Yield the bytes [start, stop) of an object. Each chunk except the last has `CHUNK_BYTES`.

    The object size in each response is verified against `record`.
    """
    buffer = bytearray()
    for data in _download_range(client, record, start, stop):
        buffer += data
        while len(buffer) >= CHUNK_BYTES:
            yield memoryview(buffer)[:CHUNK_BYTES]
            buffer = buffer[CHUNK_BYTES:]
    if buffer:
        yield memoryview(buffer)


def _download_range(
    client: ObjectStore, record: ObjectRecord, start: int, stop: int
) -> Iterator[memoryview]:
    """obstore retries only during the first `retry_timeout` of a request. Resume from the current
    offset after each later error, provided that the request made progress."""
    if start == stop:
        record.verify_size(obstore.head(client, record.key)["size"])
    offset = start
    while offset < stop:
        request_offset = offset
        try:
            response = obstore.get(client, record.key, options={"range": (offset, stop)})
        except GenericError as error:
            # A range that starts beyond the end of a truncated object.
            if "416 Range Not Satisfiable" in str(error):
                record.verify_size(obstore.head(client, record.key)["size"])
            raise
        record.verify_size(response.meta["size"])
        try:
            for data in response.stream(_RECEIVE_BYTES):
                offset += len(data)
                yield memoryview(data)
        except GenericError:
            if offset == request_offset:
                raise
