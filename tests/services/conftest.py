import pytest

from cinevox_services.backend import Backend
from cinevox_services.settings import Settings


@pytest.fixture(params=["embedded", "servers"])
def backend(request, tmp_path):
    urls = request.getfixturevalue("servers").create_urls() if request.param == "servers" else {}
    backend = Backend(Settings(data=tmp_path, lease_seconds=0.05, **urls))
    backend.prepare()
    yield backend
    backend.close()
