"""The admin in projects that are not set up like the demo."""

import os
import subprocess
import sys

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.records.scenes import approval, record
from tests.support import qstash as mock_qstash
from tests.support.processes import ROOT
from workflow_app.host import clock


@pytest.mark.slow
def test_an_unusual_project_can_use_every_page():
    command = [sys.executable, "-W", "error", "-m", "tests.admin.unusual"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("QSTASH")}

    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=60)

    assert done.stdout.splitlines() == ["Canceled the run.", "Refreshed the record from the broker."], (
        done.stderr
    )


def test_on_qstash_no_page_needs_the_engines_tables(routes, settings, operator):
    routes.serve(approval, "flow")
    run_id, later = mock_qstash.RUN_ID, clock.now() + 2 * 86400
    with mock_qstash.mocked(settings) as qstash, CaptureQueriesContext(connection) as queries:
        qstash.deliver()
        with clock.replaced(lambda: later):
            assert operator.list(attention="overdue").run_ids == [record(run_id).run_id]
            assert "QStash's delivery has not been seen" in operator.run(run_id).text("#overdue")
            operator.open("flow_control")

    assert not [query for query in queries if "workflow_app_engine" in query["sql"]]
