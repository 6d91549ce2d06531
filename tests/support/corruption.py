"""Fault injection: corruption of stored objects."""

from cinevox_services.storage.store import Store


def flip_last_bit(content):
    return content[:-1] + bytes([content[-1] ^ 1])


CORRUPTIONS = {
    "zeroed": lambda content: bytes(len(content)),
    "bit_flip": flip_last_bit,
    "truncated": lambda content: content[: len(content) // 2],
    "deleted": lambda content: None,
}


def read_object(store_url, key):
    """Read an object without verification."""
    return b"".join(Store(store_url).stream_object(key))


def corrupt_object(store_url, key, corruption="zeroed"):
    """Corrupt an object, and return its original content."""
    original_content = read_object(store_url, key)
    if (content := CORRUPTIONS[corruption](original_content)) is None:
        Store(store_url).delete_objects([key])
    else:
        Store(store_url).put_object(key, content)
    return original_content
