"""The longest write transaction of each operation on a fit of 2,000 recordings and videos."""

import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from cinevox_services.backend import Backend
from cinevox_services.settings import Settings
from tests.support.deployment import BackendServers
from tests.support.large_fit import LargeFit, observe_write_transactions, train_query_planner

RECORDING_COUNT = 2000


@contextmanager
def report_lock_time(database, operation_name):
    durations = []

    @contextmanager
    def time_transaction():
        start = time.perf_counter()
        yield
        durations.append(time.perf_counter() - start)

    with observe_write_transactions(database, time_transaction):
        yield
    print(f"  {operation_name}: {max(durations):.2f} s")


def main():
    with BackendServers() as servers:
        for database_name in ("SQLite", "Postgres"):
            for per_layer in (False, True):
                urls = servers.create_urls()
                # Redis in both cases, since publishing takes longest and takes no lock.
                del urls["store_url"]
                if database_name == "SQLite":
                    del urls["database_url"]
                print(f"{database_name}, {RECORDING_COUNT:,} recordings, {per_layer=}")
                with TemporaryDirectory() as directory:
                    backend = Backend(Settings(data=Path(directory), **urls))
                    backend.prepare()
                    if database_name == "Postgres":
                        train_query_planner(backend)
                    fit = LargeFit(backend, RECORDING_COUNT, per_layer=per_layer)
                    fit.run_life_cycle(partial(report_lock_time, backend.database))
                    backend.database.close()


if __name__ == "__main__":
    main()
