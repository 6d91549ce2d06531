"""Repackaging checkpoints from before PyTorch 1.6, which `weights_only=True` does not open.

The public C3D checkpoints have that format: five pickles (a magic number, a version, system
information, the content, the storages' keys), then each storage's element count and bytes. The
pickles are only tokenized here, never unpickled.
"""

import io
import pickle
import pickletools
import zipfile
from typing import Any, BinaryIO

LEGACY_MAGIC = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)
_FLOAT_BYTES = {"Double": 8, "Float": 4, "Half": 2, "BFloat16": 2}
_ELEMENT_BYTES = _FLOAT_BYTES | {"Long": 8, "Int": 4, "Short": 2, "Char": 1, "Byte": 1, "Bool": 1}


def repackage_as_zip(file: BinaryIO) -> io.BytesIO:
    """Convert a checkpoint to PyTorch's zip format. Malformed input raises any type of error."""
    for _ in range(3):
        _read_tokens(file)
    content, element_sizes = _rewrite_content(_read_tokens(file))
    keys = [value for _, value, _ in _read_tokens(file) if isinstance(value, str)]
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr("archive/data.pkl", content)
        archive.writestr("archive/version", "3\n")
        for key in keys:
            byte_count = int.from_bytes(file.read(8), "little") * element_sizes[key]
            storage = file.read(byte_count)
            if len(storage) != byte_count:
                raise EOFError(f"Storage {key} has {len(storage)} of {byte_count} bytes.")
            archive.writestr(f"archive/data/{key}", storage)
    output.seek(0)
    return output


def _read_tokens(file: BinaryIO) -> list[tuple[str, Any, bytes]]:
    """Return (opcode name, argument, encoded bytes) for each instruction of the next pickle."""
    offset = file.tell()
    tokens = [(code.name, argument, file.tell()) for code, argument, _ in pickletools.genops(file)]
    starts = [file.seek(offset), *(end for *_, end in tokens[:-1])]
    return [
        (name, argument, file.read(end - start))
        for (name, argument, end), start in zip(tokens, starts, strict=True)
    ]


def _rewrite_content(tokens: list[tuple[str, Any, bytes]]) -> tuple[bytes, dict[str, int]]:
    """Return the pickle with zip-format storage references, and each storage's element size."""
    output: list[bytes] = []
    element_sizes: dict[str, int] = {}
    memo: dict[int, Any] = {}
    # The argument and output index of each instruction that does not only write to the memo.
    operands: list[tuple[Any, int]] = []
    for name, argument, encoded in tokens:
        if name in ("BINPUT", "LONG_BINPUT"):
            memo[argument] = operands[-1][0]
        elif name == "BINPERSID":
            # It follows ("storage", type, key, device, element count, view) and a TUPLE opcode.
            (storage_type, _), (key, _), _, _, (_, view_index), _ = operands[-6:]
            if output[view_index] != pickle.NONE:
                raise ValueError(f"Storage {key!r} is a view; storage views are not supported.")
            output[view_index] = b""
            element_sizes[key] = _ELEMENT_BYTES[storage_type.split()[-1].removesuffix("Storage")]
        else:
            is_reference = name in ("BINGET", "LONG_BINGET")
            operands.append((memo[argument] if is_reference else argument, len(output)))
            if name in ("SHORT_BINSTRING", "BINSTRING"):
                # Python 2's byte strings, such as the content of a NumPy array, may not be UTF-8.
                text = argument.encode()
                encoded = pickle.BINUNICODE + len(text).to_bytes(4, "little") + text
        output.append(encoded)
    return b"".join(output), element_sizes
