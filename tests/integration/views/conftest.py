import pytest

from tests.integration.views.programs import UNEVEN


@pytest.fixture
def stuck(world):
    """Rank 2 is in a barrier at seq 4, where the others are in an all_reduce."""
    world.run(UNEVEN)
    return world
