import pytest


@pytest.fixture(scope="module")
def shared():
    from tests.integration.world.kernel import Kernel  # the other tests here need no Jupyter

    kernel = Kernel()
    kernel.ok("import ddpkit")
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(shared):
    shared.ok("world = ddpkit.spawn(3, backend='gloo')")
    yield shared
    shared.ok("world.close()")
