"""``WORKFLOW["EAGER"]``: a trigger does the work itself, for test suites that are built on that."""

from ..host import clock
from ..models import EngineBacklog, EngineKey, EngineMessage
from .driver import Driver


def work_off() -> None:
    """Deliver all that is due, without waiting between attempts or for a rate, and raise a run's failure."""
    if not (driver := Driver.active):
        driver = Driver()
        driver.activate_eagerly()
    driver.drive()
    while _skip_waits(clock.now()):
        driver.drive()


def _skip_waits(now: float) -> int:
    retries = EngineMessage.objects.filter(state=EngineMessage.State.READY, retried__gt=0, due__gt=now)
    used = EngineKey.objects.filter(starts__isnull=False)
    held = EngineBacklog.objects.filter(key__in=used.values("key")).update(wake_at=now)
    used.update(starts=None)
    return held + retries.update(due=now)
