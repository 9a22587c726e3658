import pytest

from tests.support.qstash import mocked


@pytest.fixture
def qstash(db, settings):
    with mocked(settings) as qstash:
        yield qstash
