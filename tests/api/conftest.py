from contextlib import ExitStack

import pytest

from cinevox_science.features.networks.vgg16 import Vgg16
from tests.support.data import upload_actions
from tests.support.deployment import (
    use_production_threading,
)
from tests.support.harness import LONG_IF_DISTRIBUTED, SimulatedStudy, run_deployment
from tests.support.pretrained import download_model


@pytest.fixture(scope="session")
def embedded_server(request):
    with run_deployment(request, "embedded") as harness:
        yield harness


@pytest.fixture(scope="session")
def distributed_server(request):
    with ExitStack() as cleanup:
        with use_production_threading():
            harness = cleanup.enter_context(run_deployment(request, "distributed"))
        yield harness


@pytest.fixture(scope="session")
def harness(request):
    """The shared embedded server or, with `on_both_deployments`, each shared server."""
    return request.getfixturevalue(f"{getattr(request, 'param', 'embedded')}_server")


@pytest.fixture
def start_server(request):
    """`start_server(deployment, **settings)` starts a server that only this test uses."""
    with ExitStack() as cleanup:
        yield lambda deployment, **settings: cleanup.enter_context(
            run_deployment(request, deployment, **settings)
        )


@pytest.fixture(scope="module", params=LONG_IF_DISTRIBUTED)
def dedicated_server(request):
    """A server of each deployment that only the tests of one module use.

    It is offline, so that it requests no generated model name from the Hugging Face Hub.
    """
    download_model(Vgg16.source)
    with ExitStack() as cleanup:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HF_HUB_OFFLINE", "1")
            harness = cleanup.enter_context(run_deployment(request, request.param))
        yield harness


@pytest.fixture(scope="session")
def study(harness):
    return SimulatedStudy(harness)


@pytest.fixture(scope="session")
def trained_network(embedded_server, public_data):
    """A process-memory network whose gates are trained on the action clips."""
    clips = upload_actions(embedded_server.client, public_data)
    return embedded_server.client.run(
        "/networks/train", architecture="process-memory", frame_size=96, **clips
    )
