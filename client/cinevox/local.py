"""Run `cinevox serve` as a child process."""

import os
import re
import secrets
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from cinevox.client import Client
from cinevox.errors import CinevoxError, Unreachable
from cinevox.installation import require_server

# Limits and allowed repositories are inherited from the environment; other settings are not.
_SERVER_SETTING = re.compile("CINEVOX_(?!MAX_|ALLOWED_REPOSITORIES)")


class LocalServer:
    """An embedded server that ignores the backend URLs in the environment.

    It stores all data in `data_directory`, and logs to that path with the suffix `.log`.
    """

    def __init__(self, data_directory: Path, settings: Mapping[str, str] | None = None) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.data_directory, self.log_path = data_directory, data_directory.with_suffix(".log")
        self.url, self.key = f"http://127.0.0.1:{port}", secrets.token_urlsafe(32)
        self._environment = {
            **{name: os.environ[name] for name in os.environ if not _SERVER_SETTING.match(name)},
            "CINEVOX_API_KEY": self.key,
            "CINEVOX_DATA": str(data_directory),
            "CINEVOX_PORT": str(port),
            "CINEVOX_PARENT_PID": str(os.getpid()),
            **(settings or {}),
        }

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def create_client(self, *, progress: bool = True) -> Client:
        return Client(self.url, self.key, progress=progress)

    def start(self) -> None:
        require_server()
        self.data_directory.parent.mkdir(parents=True, exist_ok=True)
        self.log_path.touch(mode=0o600)
        with self.log_path.open("ab") as log:
            command = [sys.executable, "-P", "-m", "cinevox", "serve"]
            self.process = subprocess.Popen(command, env=self._environment, stdout=log, stderr=log)
        with self.create_client() as client:
            try:
                client.connection.get_with_retry("/ready", lambda: self.process.poll() is not None)
            except CinevoxError:
                if self.process.poll() is None:
                    self.stop()
                    raise
                last_line = self.log_path.read_text().strip().rpartition("\n")[2]
                raise Unreachable(f"The server did not start: {last_line}") from None

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()
