import pytest
import torch

from tests.support.hub import use_local_hub


@pytest.fixture
def run_with_threads():
    def run_function(thread_count, function):
        torch.set_num_threads(thread_count)
        return function()

    original_thread_count = torch.get_num_threads()
    yield run_function
    torch.set_num_threads(original_thread_count)


@pytest.fixture
def hub(tmp_path):
    with use_local_hub(tmp_path) as server:
        yield server
