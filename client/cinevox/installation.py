"""Check for the server packages, which `cinevox-client` does not include."""

from importlib.util import find_spec

from cinevox.errors import Refused


def require_server() -> None:
    if find_spec("cinevox_api") is None:
        raise Refused(
            "This requires a local server, which cinevox-client does not include. Install the "
            "full distribution, or set CINEVOX_URL and CINEVOX_API_KEY to run analyses remotely."
        )
