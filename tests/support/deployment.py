"""docker-compose.yml without Docker: its commands, environments and health checks as processes.

Only the addresses change: every host maps to loopback, and every port to a free port.
"""

import itertools
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import pytest

from cinevox import Client

COMPOSE_FILE = Path(__file__).parents[2] / "docker-compose.yml"
SECRET_NAMES = ("POSTGRES_PASSWORD", "REDIS_PASSWORD", "S3_SECRET", "CINEVOX_API_KEY")
_SEARCH_PATH = os.pathsep.join(
    [
        str(Path(sys.executable).parent),
        os.environ["PATH"],
        *map(str, Path("/usr/lib/postgresql").glob("*/bin")),
    ]
)
_HEALTH_TIMEOUT_SECONDS = 300
# 100 ports per process, which with their gRPC ports are below the ephemeral range (32,768 and up).
_candidate_ports = itertools.count(12_000 + os.getpid() % 100 * 100)


@contextmanager
def use_production_threading():
    """Servers started in this block use all cores; `make test` limits the others to one thread."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
            patch.delenv(name, raising=False)
        yield


def list_missing_programs():
    programs = ("docker-compose", "initdb", "redis-server", "weed", "wget")
    return [program for program in programs if not shutil.which(program, path=_SEARCH_PATH)]


def convert_to_environment(**settings):
    """Map each `Settings` field to its CINEVOX_* environment variable."""
    return {f"CINEVOX_{name.upper()}": str(value) for name, value in settings.items()}


def run_cli(*arguments, **settings):
    environment = os.environ | convert_to_environment(**settings)
    command = [sys.executable, "-m", "cinevox", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def run_compose_config(variables, *options):
    """Run `docker-compose config` with `variables`. The process's stdout is the JSON model."""
    command = ["docker-compose", "-f", COMPOSE_FILE, "--env-file", os.devnull, *options]
    command += ["config", "--format", "json"]
    environment = {"PATH": _SEARCH_PATH, **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def find_free_port():
    """Return a free port as a string. SeaweedFS also binds `port + 10_000`, for gRPC."""
    while True:
        port = next(_candidate_ports)
        with suppress(OSError):
            for required_port in (port, port + 10_000):
                socket.create_server(("127.0.0.1", required_port)).close()
            return str(port)


def kill_process_tree(root):
    """Send SIGKILL to the `Popen` object `root` and its descendants, and reap `root`."""
    if root.poll() is None:
        for process in [*psutil.Process(root.pid).children(recursive=True), root]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    root.wait()


class BackendServers:
    """The backend servers: Postgres, Redis and SeaweedFS."""

    def __enter__(self):
        self.secrets = {name: secrets.token_hex(16) for name in SECRET_NAMES}
        self.directory = Path(tempfile.mkdtemp(prefix="cinevox-"))
        self.directory.chmod(0o755)
        compose_ports = ("5432", "6379", "8333", "9333", "9334", "8080", "8888")
        self.ports = {port: find_free_port() for port in compose_ports}
        self.services = json.loads(run_compose_config(self.secrets).stdout)["services"]
        self.processes, self._deployment_indices = {}, itertools.count(1)
        self._postgres_user = "nobody" if os.geteuid() == 0 else None
        try:
            self._create_postgres_cluster()
            for name in ("seaweedfs", "postgres", "redis"):
                self.start_service(name)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            kill_process_tree(process)
        shutil.rmtree(self.directory)

    def get_environment(self, service_name):
        inherited_variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("CINEVOX_", "AWS_"))
        }
        service_variables = {
            name: self._rewrite_addresses(value)
            for name, value in self.services[service_name]["environment"].items()
        }
        return inherited_variables | service_variables | {"PATH": _SEARCH_PATH}

    def build_command(self, service_name, port_overrides=None):
        service = self.services[service_name]
        arguments = (service.get("entrypoint") or []) + service["command"]
        return [self._rewrite_addresses(argument, port_overrides) for argument in arguments]

    def wait_until_healthy(self, service_name, process, log_path, port_overrides=None):
        _, *arguments = self.services[service_name]["healthcheck"]["test"]
        command = [self._rewrite_addresses(argument, port_overrides) for argument in arguments]
        environment = self.get_environment(service_name)
        deadline = time.monotonic() + _HEALTH_TIMEOUT_SECONDS
        # The gateway's health check starts an interpreter, so it runs only once the port is open.
        while not (
            all(map(_is_listening, (port_overrides or {}).values()))
            and subprocess.run(command, env=environment, capture_output=True).returncode == 0
        ):
            is_starting = process.poll() is None and time.monotonic() < deadline
            assert is_starting, log_path.read_text()[-3000:]
            time.sleep(0.2)

    def start_service(self, service_name):
        if service_name == "postgres":
            # Equivalent to the image's entry point.
            cluster = self.directory / "postgres"
            options = f"-D {cluster} -h 127.0.0.1 -p {self.ports['5432']} -k {cluster}"
            command, user = ["postgres", *options.split()], self._postgres_user
        else:
            command, user = self.build_command(service_name), None
            command += ["--databases", "200"] if service_name == "redis" else []
        log_path = self.directory / f"{service_name}.log"
        with log_path.open("ab") as log_file:
            self.processes[service_name] = subprocess.Popen(
                command,
                env=self.get_environment(service_name),
                cwd=self.directory,
                user=user,
                stdout=log_file,
                stderr=log_file,
            )
        self.wait_until_healthy(service_name, self.processes[service_name], log_path)

    def stop_service(self, service_name):
        process = self.processes[service_name]
        if service_name == "postgres":
            process.send_signal(signal.SIGQUIT)
            process.wait()
        kill_process_tree(process)

    def restart_busy_seaweedfs(self):
        """Restart SeaweedFS if it is in a busy loop, which version 4.18 enters on some starts.

        The loop occupies a core until the process exits. Normal use is about 2% of a core.
        """
        process = psutil.Process(self.processes["seaweedfs"].pid)
        cpu_times, age_seconds = process.cpu_times(), time.time() - process.create_time()
        if cpu_times.user + cpu_times.system > 5 + 0.2 * age_seconds:
            self.stop_service("seaweedfs")
            self.start_service("seaweedfs")

    def create_urls(self):
        """Return the compose file's three URLs for a new database, Redis database and S3 prefix."""
        index, environment = next(self._deployment_indices), self.get_environment("worker")
        postgres_url = environment["CINEVOX_DATABASE_URL"].removesuffix("cinevox")
        with psycopg.connect(f"{postgres_url}postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE cinevox{index}")
        store_url = environment["CINEVOX_STORE_URL"]
        return {
            "database_url": f"{postgres_url}cinevox{index}",
            "broker_url": environment["CINEVOX_BROKER_URL"].removesuffix("0") + str(index),
            "store_url": store_url.replace("@cinevox?", f"@cinevox/{index}?"),
        }

    def _rewrite_addresses(self, text, port_overrides=None):
        """Replace the compose file's hosts, ports and data directory with the local ones."""
        ports = self.ports | (port_overrides or {})
        text = re.sub(r"\b(postgres|redis|seaweedfs)(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(r"\b\d{4}\b", lambda match: ports.get(match[0], match[0]), text)
        return text.replace("-dir=/data", f"-dir={self.directory}")

    def _create_postgres_cluster(self):
        environment, cluster = self.get_environment("postgres"), self.directory / "postgres"
        cluster.mkdir()
        if self._postgres_user:
            shutil.chown(cluster, self._postgres_user)
        (self.directory / "password").write_text(environment["POSTGRES_PASSWORD"])
        options = f"-D {cluster} -U {environment['POSTGRES_USER']} -E UTF8 --no-sync"
        options += f" --auth=scram-sha-256 --pwfile={self.directory}/password"
        subprocess.run(
            ["initdb", *options.split()],
            env=environment,
            cwd=self.directory,
            user=self._postgres_user,
            check=True,
            capture_output=True,
        )


class DistributedDeployment:
    """A distributed deployment: `migrate`, then gateways and workers that share only the URLs.

    `data`, `log`, `url`, `key` and `create_client` match those of `LocalServer`.
    """

    def __init__(self, servers, data_directory, settings=None, worker_names=("worker",)):
        self.servers, self.data_directory, self.urls = (
            servers,
            data_directory,
            servers.create_urls(),
        )
        self.key, self.log_path = (
            servers.secrets["CINEVOX_API_KEY"],
            data_directory.with_suffix(".log"),
        )
        self.ports, self.processes, self._worker_names = {}, {}, worker_names
        self.settings = convert_to_environment(**self.urls, parent_pid=os.getpid())
        self.settings |= settings or {}
        self.url = self.allocate_gateway_url("gateway")

    def __enter__(self):
        assert self.start_process("migrate").wait() == 0, self.log_path.read_text()
        del self.processes["migrate"]
        for name in (*self._worker_names, "gateway"):
            self.start_process(name)
        with self.create_client() as client:
            client.connection.get_with_retry("/ready")
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            kill_process_tree(process)

    def allocate_gateway_url(self, process_name):
        self.ports[process_name] = {"8000": (port := find_free_port())}
        return f"http://127.0.0.1:{port}"

    def create_client(self, progress=False):
        return Client(self.url, self.key, progress=progress)

    def start_process(self, process_name, **settings):
        """`process_name` is a service name with an optional index, such as "worker 2"."""
        service_name, ports = process_name.split()[0], self.ports.get(process_name)
        variables = {
            "CINEVOX_DATA": str(self.data_directory / process_name),
            **self.settings,
            **settings,
        }
        with self.log_path.open("ab") as log_file:
            process = self.processes[process_name] = subprocess.Popen(
                self.servers.build_command(service_name, ports),
                env=self.servers.get_environment(service_name) | variables,
                stdout=log_file,
                stderr=log_file,
            )
        if service_name == "gateway":
            self.servers.wait_until_healthy(service_name, process, self.log_path, ports)
        return process


def _is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", int(port))) == 0
