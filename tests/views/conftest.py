import pytest

from tests.behaviour.helpers import Work, one_step
from tests.support.qstash import mocked


@pytest.fixture
def qstash(db, settings):
    with mocked(settings) as qstash:
        yield qstash


@pytest.fixture
def work(routes):
    """The function of "work", the only step of the workflow at /flows/flow/."""
    work = Work("done")
    one_step(routes, work)
    return work
