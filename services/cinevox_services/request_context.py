"""Properties of the current HTTP request, which the gateway sets after authentication."""

from contextvars import ContextVar

KEY_ID = ContextVar("key_id", default="")
MAX_BODY_BYTES: ContextVar[int] = ContextVar("max_body_bytes")
