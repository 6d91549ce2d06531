"""Servers that run on a release's stored data. `generate.py` describes the archives."""

import json
import subprocess
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from cinevox.local import LocalServer
from tests.support.deployment import kill_process_tree, use_production_threading
from tests.support.harness import ServerHarness

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.zst"))


@pytest.fixture(
    scope="module",
    params=[(path, database) for path in ARCHIVES for database in ("sqlite", "postgres")],
    ids=lambda param: f"{param[0].name.partition('.')[0]}-{param[1]}",
)
def release(request, tmp_path_factory):
    """The current server on a release's stored data, with that release's expected responses."""
    archive_path, database = request.param
    settings = {}
    root = tmp_path_factory.mktemp("release")
    with tarfile.open(archive_path) as archive:
        archive.extractall(root)
    if database == "postgres":
        servers = request.getfixturevalue("servers")
        url = settings["CINEVOX_DATABASE_URL"] = servers.create_urls()["database_url"]
        (root / "data" / "catalog.db").unlink()
        # The changelog's command for upgrading Postgres.
        command = ["psql", "-1", "-v", "ON_ERROR_STOP=1", "-f", root / "catalog.sql", url]
        subprocess.run(command, env=servers.get_environment("postgres"), check=True)
    with use_production_threading():
        server = LocalServer(root / "data", settings)
    server.urls = {"database_url": settings.get("CINEVOX_DATABASE_URL", "")}
    with server, ServerHarness(server) as harness:
        yield SimpleNamespace(
            harness=harness,
            inputs=root / "inputs",
            outputs=np.load(root / "expected.npz"),
            **json.loads((root / "expected.json").read_text()),
        )
        kill_process_tree(server.process)
