"""Commands that run and administer a server."""

import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn
from urllib.parse import quote

from typer import Argument, Option, Typer

from cinevox.cli.output import open_client

app = Typer()
keys_app = Typer(help="Manage API keys, at CINEVOX_URL with an admin key.", no_args_is_help=True)
app.add_typer(keys_app, name="keys")

DataDirectory = Annotated[
    Path | None, Option("--data", help="The data directory.", show_default="~/.cinevox")
]
Host = Annotated[str | None, Option(help="The address to listen on.", show_default="127.0.0.1")]
Port = Annotated[int | None, Option(help="The port to listen on.", show_default="8000")]
Backup = Annotated[Path | None, Option(help="A backup from which to replace corrupted objects.")]
Networks = Annotated[
    list[str] | None, Argument(help="Such as hf:facebook/dinov2-small.", show_default="vgg16")
]
ExitWhenIdle = Annotated[
    bool, Option("--exit-when-idle", help="Exit after CINEVOX_IDLE_SECONDS (60) without a job.")
]
Role = Annotated[str, Option(help="read, write or admin.")]

_MAINTENANCE_MODULE = "cinevox_services.runtime.maintenance"


@app.command("serve")
def run_server(data_directory: DataDirectory = None, host: Host = None, port: Port = None) -> None:
    """Run the gateway and one worker on this machine."""
    _exec_module("cinevox_services.runtime.embedded", data=data_directory, host=host, port=port)


@app.command("api")
def run_gateway(data_directory: DataDirectory = None, host: Host = None, port: Port = None) -> None:
    """Run only the gateway."""
    _exec_module("cinevox_api", data=data_directory, host=host, port=port)


@app.command("worker")
def run_worker(data_directory: DataDirectory = None, exit_when_idle: ExitWhenIdle = False) -> None:
    """Run only one worker. On SIGTERM it saves a checkpoint and requeues its job."""
    _exec_module("cinevox_workers", *["--exit-when-idle"] * exit_when_idle, data=data_directory)


@app.command("download-weights")
def download_weights(networks: Networks = None) -> None:
    """Download the pretrained weights of NETWORKS into HF_HOME, and print their pinned names.

    Copy that directory to a machine with no network, for its gateway and its workers.
    """
    _exec_module("cinevox_workers.download_weights", *(networks or ["vgg16"]))


@app.command("migrate")
def migrate_database(data_directory: DataDirectory = None) -> None:
    """Migrate the database to the current schema. Every service also does this at start-up."""
    _exec_module(_MAINTENANCE_MODULE, "migrate", data=data_directory)


@app.command("backup")
def create_backup(directory: Path, data_directory: DataDirectory = None) -> None:
    """Copy all data into DIRECTORY while the server runs. A later run updates it incrementally."""
    _exec_module(_MAINTENANCE_MODULE, "backup", str(directory), data=data_directory)


@app.command("restore")
def restore_backup(directory: Path, data_directory: DataDirectory = None) -> None:
    """Restore the backup in DIRECTORY into an empty installation."""
    _exec_module(_MAINTENANCE_MODULE, "restore", str(directory), data=data_directory)


@app.command("verify")
def verify_objects(data_directory: DataDirectory = None, repair_from: Backup = None) -> None:
    """Verify the checksums of all stored objects. The exit status is 1 if any is corrupted."""
    _exec_module(_MAINTENANCE_MODULE, "verify", str(repair_from or ""), data=data_directory)


@keys_app.command("add")
def add_key(name: str, role: Role = "write") -> None:
    """Create a key and print it. It cannot be retrieved later."""
    with open_client() as client:
        print(client.post("/keys", name=name, role=role)["key"])


@keys_app.command("list")
def list_keys() -> None:
    """Print each key's id, role and name."""
    with open_client() as client:
        for key in client.items("keys"):
            print(key["id"], "revoked" if key["revoked_at"] else key["role"], key["name"], sep="\t")


@keys_app.command("revoke")
def revoke_key(id: str) -> None:
    """Revoke a key immediately."""
    with open_client() as client:
        client.delete(f"/keys/{quote(id, safe='')}")


def _exec_module(module: str, *arguments: str, **settings: object) -> NoReturn:
    """Replace this process with `module`, so that signals are delivered to the server directly."""
    environment = os.environ | {
        f"CINEVOX_{name.upper()}": str(value)
        for name, value in settings.items()
        if value is not None
    }
    os.execve(sys.executable, [sys.executable, "-P", "-m", module, *arguments], environment)
