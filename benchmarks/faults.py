"""200 mixed requests on a distributed deployment, through two rounds of every fault."""

from benchmarks.measurement import measure_resources, run_server
from tests.support.deployment import BackendServers
from tests.support.faults import run_under_faults
from tests.support.harness import ServerHarness

if __name__ == "__main__":
    options = {"request_count": 200, "round_count": 2, "video_seconds": 150}
    with (
        BackendServers() as servers,
        run_server() as (server, _, directory),
        measure_resources() as usage,
    ):
        attempt_counts = run_under_faults(servers, ServerHarness(server), directory, **options)
    retried_count = sum(attempt_count > 1 for attempt_count in attempt_counts)
    print(f"all {len(attempt_counts)} jobs match, {retried_count} retried; {usage.seconds:.0f} s")
