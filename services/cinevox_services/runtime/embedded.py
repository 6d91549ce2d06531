"""`cinevox serve`: a gateway and one worker, as child processes. If one exits, both stop."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress

from filelock import FileLock, Timeout

from cinevox_services.backend import Backend
from cinevox_services.db.disk_reserve import release_reserve
from cinevox_services.jobs.recovery import reset_jobs_after_restart
from cinevox_services.keys import create_sign_in_token, generate_secret
from cinevox_services.runtime.permissions import create_private_file
from cinevox_services.runtime.processes import PARENT_VARIABLE, exit_on_parent_exit
from cinevox_services.runtime.startup import prepare_or_exit
from cinevox_services.runtime.temporary_directories import delete_abandoned_directories
from cinevox_services.settings import Settings, load_settings_or_exit
from cinevox_services.storage.garbage_collection import delete_orphaned_objects

_EXIT_TIMEOUT_SECONDS = 5


def main() -> None:
    exit_on_parent_exit()
    settings = load_settings_or_exit()
    settings.create_directories()
    try:
        with FileLock(settings.data / "lock", timeout=2, mode=0o600):
            _require_free_port(settings)
            prepare_or_exit(lambda: _prepare_data_directory(settings))
            sys.exit(_supervise_processes(settings))
    except Timeout:
        sys.exit(f"Another `cinevox serve` is using {settings.data}. Stop it, or set --data.")


def _require_free_port(settings: Settings) -> None:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        socket.create_server((settings.host, settings.port), family=family).close()
    except OSError as error:
        sys.exit(f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. Set --port.")


def _prepare_data_directory(settings: Settings) -> None:
    """Clean up after the previous `cinevox serve`. Holding the lock proves that it has exited."""
    delete_abandoned_directories(settings)
    backend = Backend(settings)
    # On a full disk, startup requires this space. The gateway refills the reserve.
    release_reserve(backend.database)
    backend.prepare()
    for file in settings.data.glob(f"{settings.queue_file.name}*"):
        file.unlink()
    if settings.database_url.startswith("sqlite"):
        with backend.database.begin_write() as session:
            reset_jobs_after_restart(session)
        delete_orphaned_objects(backend, grace_seconds=0)
    if settings.broker_url.startswith("sqla+"):
        # The gateway and the worker would race to create the queue's tables.
        with backend.celery.connection_for_write() as connection:
            for queue in backend.celery.amqp.queues.values():
                queue.declare(channel=connection.default_channel)


def _get_or_create_key(settings: Settings) -> str:
    path = settings.data / "api-key"
    create_private_file(path)
    if not path.stat().st_size:
        path.write_text(generate_secret())
    print(f"The API key is in {path}", flush=True)
    return path.read_text().strip()


def _get_local_host(settings: Settings) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)


def _is_listening(settings: Settings) -> bool:
    with suppress(OSError), socket.create_connection((_get_local_host(settings), settings.port), 1):
        return True
    return False


def _create_page_url(settings: Settings) -> str:
    """Return the page's URL, with a single-use sign-in token unless `settings.api_key` is set."""
    host = _get_local_host(settings)
    url = f"http://{f'[{host}]' if ':' in host else host}:{settings.port}/"
    if settings.api_key:
        return url
    with Backend(settings).database.begin_write() as session:
        return f"{url}#token={create_sign_in_token(session)}"


def _supervise_processes(settings: Settings) -> int:
    """Run the child processes until a signal arrives or one exits. Return the exit status."""
    secret = settings.api_key
    api_key = secret.get_secret_value() if secret else _get_or_create_key(settings)
    environment = {**os.environ, "CINEVOX_API_KEY": api_key, PARENT_VARIABLE: str(os.getpid())}
    stop_event = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())
    processes = [
        subprocess.Popen([sys.executable, "-P", "-m", module], env=environment)
        for module in ("cinevox_api", "cinevox_workers")
    ]
    is_announced = False
    while not stop_event.wait(0.2) and all(process.poll() is None for process in processes):
        if not is_announced and (is_announced := _is_listening(settings)):
            print(f"Cinevox is at {_create_page_url(settings)}", flush=True)
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(settings.shutdown_seconds + _EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
    return 0 if stop_event.is_set() else 1


if __name__ == "__main__":
    main()
