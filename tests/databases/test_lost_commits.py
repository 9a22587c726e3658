"""Records are a cache, and a failure to write them is only logged. A lost connection must still be heard."""

from unittest import mock

import pytest
from django.db import Error, connection

from tests.workers.project.workflows import Quick
from workflow_app import Client
from workflow_app.engine.worker.delivery import carry
from workflow_app.engine.worker.dispatcher import Dispatcher
from workflow_app.records import writer
from workflow_app.views import deliver

pytestmark = pytest.mark.breaks_records


def losing_the_connection():
    def end_session(*_):
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_terminate_backend(pg_backend_pid())")

    return mock.patch.object(writer, "find_records", end_session)


def test_a_trigger_that_was_rolled_back_returns_no_run_id(deployment):
    with losing_the_connection(), pytest.raises(Error):
        Client().trigger(Quick, {}, run_id="given")

    assert list(Client().logs()) == []


def test_a_worker_keeps_an_outcome_whose_transaction_was_rolled_back(deployment):
    run_id, dispatcher = Client().trigger(Quick, {}), Dispatcher()
    [claim] = dispatcher.dispatch([], {"steps": 1}).claims
    delivered = [carry(claim, deliver)]
    [claim] = dispatcher.dispatch(delivered, {"steps": 1}).claims
    delivered = [carry(claim, deliver)]

    with losing_the_connection(), pytest.raises(Error):
        dispatcher.dispatch(delivered, {})

    dispatcher.dispatch(delivered, {})
    assert [log.state for log in Client().logs([run_id])] == ["succeeded"]
