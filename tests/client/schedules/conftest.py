from datetime import datetime, timezone

import pytest

# A Monday
START = datetime(2030, 1, 7, 12, 0, 30, tzinfo=timezone.utc)


@pytest.fixture(autouse=True)
def _only_their_own_schedules(without_the_demos_schedule):
    pass


@pytest.fixture
def workflows(workflows):
    workflows.now = START
    return workflows


@pytest.fixture
def job(routes):
    """Deploys the workflow "job" with these schedules. Its payload may say how long it sleeps."""

    def job(context):
        if pause := (context.request_payload or {}).get("sleep"):
            context.sleep("pause", pause)
        return context.run("work", lambda: context.scheduled_for)

    return lambda *schedules, **attributes: routes.serve(job, schedules=list(schedules), **attributes)
