"""A site whose worker lets a run go on in one call, as a real one does, but in the test's thread."""

from functools import partial

from workflow_app.engine.worker.delivery import carry
from workflow_app.engine.worker.dispatcher import InlineWorker
from workflow_app.host.stopping import Stop, current_stop
from workflow_app.views import deliver

from .site import Site


class SiteThatGoesOn(Site):
    def __init__(self, settings):
        super().__init__(settings)
        self.worker = _Worker(self.reports)

    def requests(self, run_id):
        """A run's end that commits with its last result stands for the request that QStash would make."""
        ends = (each for each in self.reports if each.ending and each.step)
        return super().requests(run_id) + sum(each.request.run.run_id == run_id for each in ends)


class _Worker(InlineWorker):
    free_threads = 1

    def __init__(self, reports):
        super().__init__(deliver)
        self._reports = reports

    def carry(self, claim):
        return carry(claim, deliver, partial(setattr, self, "started"), self)

    def is_connected(self):
        return True

    def end_step(self, result):
        return True

    def commit(self, delivered):
        if delivered.members:
            return None
        claim = self.dispatcher.go_on([delivered], {"steps": self.free_threads}).get(delivered.claim)
        if claim:
            self._reports.append(delivered.report)
            current_stop.set(Stop())
        return claim


class Turn:
    """For ``carry``: its thread is always clean, and ``commit`` gives the claim to go on with."""

    def __init__(self, commit):
        self.commit = commit

    def is_connected(self):
        return True

    def end_step(self, result):
        return True
