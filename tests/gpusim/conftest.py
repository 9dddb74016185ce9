import pytest

from tools import gpusim


@pytest.fixture(scope="session")
def installed_simulator():
    if gpusim.has_real_gpu():
        pytest.skip("CuPy runs on the real GPU in this process")
    return gpusim.install()


@pytest.fixture(autouse=True)
def sim(installed_simulator):
    yield installed_simulator
    installed_simulator.synchronize()


@pytest.fixture(scope="session")
def cp(installed_simulator):
    import cupy

    return cupy
