import subprocess
import sys

# The database has no tables, which the compute process reports like an unavailable database.
SUPERVISOR_PROGRAM = """
import sys
from cinevox_services.settings import Settings
from cinevox_workers.runtime.worker import ComputeProcess
process = ComputeProcess(Settings(data=sys.argv[1]))
error = process.submit("job", 1).exception()
process.kill()
print(type(error).__name__, "torch" in sys.modules)
"""


def test_compute_process_error_does_not_import_torch_in_supervisor(tmp_path):
    output = subprocess.check_output(
        [sys.executable, "-c", SUPERVISOR_PROGRAM, tmp_path], text=True
    )
    assert output.split() == ["BackendUnavailableError", "False"]
