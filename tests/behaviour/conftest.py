"""These tests use only ``site`` and the public interface, so that they can run on either broker."""

import pytest

from tests.support.third_party import serving


@pytest.fixture
def third_party():
    with serving() as server:
        yield server
