import copy

import pytest

import subreg_lib as sr
from subreg_lib.models.runtime import own_random_state


@pytest.fixture(scope="session", autouse=True)
def _scratch_home(tmp_path_factory):
    """No test reads or writes the checkout's data folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUBREG_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def data():
    return sr.load_dataset("smoke")


@pytest.fixture(scope="session")
def config():
    return sr.Config.from_profile("smoke", precision="float32")


@pytest.fixture(scope="session")
def start(config):
    with own_random_state(0):
        return sr.load_model(config.model, **config.model_options)


@pytest.fixture(scope="session")
def baseline(start, data):
    return sr.train(start, data, "baseline", sr.Config.from_profile("smoke", "baseline", precision="float32"))


@pytest.fixture(scope="session")
def precise(baseline):
    """The baseline in float64, for tests that compare two searches: in float32 a near tie could go either way."""
    return copy.deepcopy(baseline).double()


def pytest_collection_modifyitems(items):
    """The longest test starts first, so that the other processes can share all the rest."""
    items.sort(key=lambda item: item.name != "test_every_notebook_passes_nbval_on_smoke")
