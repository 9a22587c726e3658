import gc
import logging

import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from workflow_app.host import clock, declarations

from .support.over_http import SiteOverHttp
from .support.qstash import mocked
from .support.site import Routes, Site

hypothesis_settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
hypothesis_settings.load_profile("seeded")


def pytest_collection_finish():
    """What is loaded by now stays, so the collector need not go through it again and again."""
    gc.freeze()


def pytest_pycollect_makeitem(collector, name, obj):
    """A module's BORROWED_MODULES are collected as its children, so that its fixtures apply to them."""
    if name != "BORROWED_MODULES":
        return None
    return [
        pytest.Module.from_parent(
            collector, path=path, name=path.stem, nodeid=f"{collector.nodeid}::{path.stem}"
        )
        for path in obj
    ]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "workers":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _declarations(monkeypatch):
    """A job that a test declares is gone after it."""
    declarations.discover()
    monkeypatch.setattr(declarations, "registered", dict(declarations.registered))
    declarations.version += 1


@pytest.fixture
def without_the_demos_schedule(monkeypatch):
    """Whether it ticks while a test lets time pass would depend on the time of day."""
    monkeypatch.setattr("project.shop.reports.NightlyReport.schedules", [])


@pytest.fixture
def routes(settings):
    return Routes(settings)


@pytest.fixture
def site(db, settings):
    site = Site(settings)
    with clock.replaced(lambda: site.now):
        yield site


@pytest.fixture
def qstash(db, settings):
    with mocked(settings) as qstash:
        yield qstash


@pytest.fixture(params=["embedded", pytest.param("qstash", marks=pytest.mark.django_db(transaction=True))])
def either_site(request, settings):
    """The embedded engine, and then the QStash broker with the engine as its server."""
    if request.param == "embedded":
        yield request.getfixturevalue("site")
    else:
        request.getfixturevalue("transactional_db")
        with SiteOverHttp.running(settings) as site:
            yield site


@pytest.fixture(autouse=True)
def _records_do_not_fail_unseen(request):
    """The app only logs a failure to record, which would let a broken writer pass every test."""
    failures = []

    class Watch(logging.Handler):
        def emit(self, record):
            if record.exc_info and "could not be recorded" in record.msg:
                failures.append(self.format(record))

    logger, watch = logging.getLogger("workflow_app"), Watch()
    logger.addHandler(watch)
    yield
    logger.removeHandler(watch)
    assert not failures or request.node.get_closest_marker("breaks_records"), failures[0]
