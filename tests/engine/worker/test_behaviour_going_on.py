"""The behaviour suite once more, with no replay between quick steps."""

from pathlib import Path

import pytest

from tests import behaviour
from tests.behaviour.conftest import *  # noqa: F403
from tests.support.going_on import SiteThatGoesOn
from workflow_app.host import clock

BORROWED_MODULES = sorted(Path(behaviour.__file__).parent.glob("test_*.py"))

pytestmark = pytest.mark.slow


@pytest.fixture
def site(request, db, settings):
    if request.node.get_closest_marker("replays"):
        pytest.skip("true only where each delivery replays")
    site = SiteThatGoesOn(settings)
    with clock.replaced(lambda: site.now):
        yield site


@pytest.fixture
def either_site(site):
    return site
