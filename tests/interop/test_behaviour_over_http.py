"""The behaviour suite once more: on the QStash broker, which talks to the engine's API over sockets."""

from pathlib import Path

import pytest

from .. import behaviour
from ..behaviour.conftest import *  # noqa: F403
from ..support.over_http import SiteOverHttp

BORROWED_MODULES = sorted(Path(behaviour.__file__).parent.glob("test_*.py"))


@pytest.fixture
def site(request, transactional_db, settings):
    if request.node.get_closest_marker("embedded_only"):
        pytest.skip("true of the embedded broker alone")
    with SiteOverHttp.running(settings) as site:
        yield site
