import pytest

from tests.support.qstash import mocked

from .scenes import either_site  # noqa: F401


@pytest.fixture
def qstash(db, settings):
    with mocked(settings) as qstash:
        yield qstash
