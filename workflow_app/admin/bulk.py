"""The list's actions on many runs: one confirmation, then batch after batch, then what became of them."""

import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin import helpers
from django.core import signing
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..client import lineage
from ..client.steering import Tally
from ..exceptions import WorkflowError
from ..host.database import chunks
from ..models import WorkflowRun
from .actions import Action, Cancel, Discard, Restart, Resume, cancel_children, canceled_among
from .once import REPEATED, Done, Stale, new_ticket, once
from .pages import Reader, RunPages, Runs, log_cancels
from .run_list import bounded_count

# Seconds for which a job's signed token is valid
MAX_AGE = 86400
# How many different errors are told apart, and how many runs are named for each
MAX_ERRORS = 20
MAX_EXAMPLES = 10
MAX_SKIPPED = 50
MAX_ERROR_LENGTH = 500
# Seconds after which a request takes no further run
BATCH_SECONDS = 2.0
# The most runs that one confirmation covers
MAX_RUNS = 50_000
# After so many errors in a row the broker is likely to be down, and the operator is asked whether to go on.
MAX_ERRORS_IN_A_ROW = 20

_SALT = "workflow_app.admin.jobs:%s"
KINDS: dict[str, type[Action]] = {kind.name: kind for kind in (Resume, Restart, Discard, Cancel)}
WORDING = {
    "resume": {"title": _("Resume runs"), "done": _("resumed")},
    "restart": {"title": _("Restart runs"), "done": _("restarted")},
    "discard": {"title": _("Discard runs"), "done": _("discarded")},
    "cancel": {"title": _("Cancel runs"), "done": _("canceled")},
}


@dataclass
class BulkJob:
    """The browser carries a job from one request to the next, signed, so it needs no table and no worker."""

    action: str
    # The records that were counted for the confirmation and are still to be handled, oldest first
    pks: list[int]
    # The list's query string, for the link back to it
    query: str
    ticket: str = field(default_factory=new_ticket)
    children: bool = False
    # Why the children of some batch may not have been canceled. Later batches do not try them again.
    children_problem: str = ""
    tally: Tally = field(default_factory=Tally)
    # The record and id of the first runs that no longer needed it
    skipped: list[tuple[int, str]] = field(default_factory=list)
    # By message: how many runs had it, and the record and id of the first few
    errors: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def total(self) -> int:
        return self.tally.handled + len(self.pks)

    @property
    def other_errors(self) -> int:
        return self.tally.failed - sum(int(error["count"]) for error in self.errors.values())

    def note_error(self, pk: int, run_id: str, message: str) -> None:
        message = message.replace(run_id, "…")[:MAX_ERROR_LENGTH]
        if message in self.errors or len(self.errors) < MAX_ERRORS:
            error = self.errors.setdefault(message, {"count": 0, "runs": []})
            error["count"] += 1
            error["runs"] = [*error["runs"], (pk, run_id)][:MAX_EXAMPLES]

    def sign(self, user: Any) -> str:
        # The gaps between ids compress to almost nothing.
        gaps = [later - earlier for earlier, later in pairwise([0, *self.pks])]
        fields = {**vars(self), "pks": gaps, "tally": asdict(self.tally)}
        return signing.dumps(fields, salt=_SALT % user.pk, compress=True)

    @classmethod
    def unsign(cls, token: str, user: Any) -> "BulkJob":
        """Raises ``signing.BadSignature``."""
        fields = signing.loads(token, salt=_SALT % user.pk, max_age=MAX_AGE)
        return cls(**{**fields, "pks": list(accumulate(fields["pks"])), "tally": Tally(**fields["tally"])})


def _list_action(kind: type[Action], description: Any) -> Any:
    def confirm(self: "BulkPages", request: HttpRequest, runs: Runs) -> HttpResponse | None:
        return self._confirm(request, kind, runs)

    return admin.action(confirm, description=description)


class ActionForm(helpers.ActionForm):
    """The theme django-unfold shows its button, and selects all runs, only through these attributes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["action"].widget.attrs["x-model"] = "action"
        self.fields["select_across"].widget.attrs["x-model"] = "selectAcross"


class BulkPages(RunPages):
    action_form = ActionForm
    actions = tuple(KINDS)
    resume = _list_action(Resume, _("Resume selected runs"))
    restart = _list_action(Restart, _("Restart selected runs"))
    discard = _list_action(Discard, _("Discard selected runs"))
    cancel = _list_action(Cancel, _("Cancel selected runs"))

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> Any:
        """Leave out the site-wide actions, which would read and change the records behind the broker."""
        barred = {*dict(self.admin_site.actions), *(name for name in KINDS if not self._may(request, name))}
        location = [] if action_location is None else [action_location]  # only Django 6.1 and later have it
        actions = super().get_actions(request, *location)
        return {name: action for name, action in actions.items() if name not in barred}

    def bulk_view(self, request: HttpRequest) -> HttpResponse:
        self._require(request)
        try:
            job = BulkJob.unsign(request.POST.get("job", ""), request.user)
        except signing.BadSignature:
            message = gettext("That confirmation is no longer valid. Select the runs again.")
            return self._redirect(request, message, messages.WARNING, "changelist")
        self._require(request, job.action)
        job.children = job.action == Cancel.name and (job.children or "children" in request.POST)
        try:
            done, is_new = once(request, request.POST["job"], partial(self._work, request, job))
        except Stale as error:
            return self._redirect(request, error, messages.WARNING, "changelist")
        if not is_new:
            self.message_user(request, str(REPEATED))
        job = BulkJob.unsign(done.then, request.user)
        return self._job_page(request, "bulk_progress", job, done.then, obstacle=done.message)

    def _confirm(self, request: HttpRequest, kind: type[Action], runs: Runs) -> HttpResponse | None:
        pks = list(kind.candidates(runs).order_by("id").values_list("pk", flat=True)[: MAX_RUNS + 1])
        if not pks:
            message = gettext("“%(action)s” applies to none of these runs.") % {"action": kind.title}
            self.message_user(request, message, messages.WARNING)
            return None
        job = BulkJob(kind.name, pks[:MAX_RUNS], request.GET.urlencode())
        examples = WorkflowRun.objects.filter(pk__in=pks[:5]).only("run_id", "workflow", "state")
        return self._job_page(
            request,
            "bulk_confirm",
            job,
            job.sign(request.user),
            consequence=kind.consequence,
            has_more=len(pks) > MAX_RUNS,
            has_others=bounded_count(runs) > len(pks),
            examples=examples.order_by("id"),
        )

    def _job_page(
        self, request: HttpRequest, template: str, job: BulkJob, token: str, **context: Any
    ) -> HttpResponse:
        return self._render(request, template, job=job, token=token, **WORDING[job.action], **context)

    def _work(self, request: HttpRequest, job: BulkJob) -> Done:
        """Do one batch. The message is the reason to ask the operator before the next, if there is one."""
        deadline, reader = time.monotonic() + BATCH_SECONDS, Reader(request)
        acted, errors_in_a_row, obstacle = [], 0, ""
        for pk, run in self._remaining(request, job):
            outcome = job.tally.attempt(partial(self._act, request, KINDS[job.action], run))
            job.pks.remove(pk)
            if run and isinstance(outcome, WorkflowError):
                job.note_error(pk, run.run_id, reader.text(str(outcome)))
                errors_in_a_row += 1
            elif run and outcome:
                acted.append(run.run_id)
                errors_in_a_row = 0
            elif run:
                job.skipped = [*job.skipped, (pk, run.run_id)][:MAX_SKIPPED]
            if errors_in_a_row >= MAX_ERRORS_IN_A_ROW or time.monotonic() >= deadline:
                break
        if job.pks and (errors_in_a_row >= MAX_ERRORS_IN_A_ROW or (errors_in_a_row and not acted)):
            obstacle = gettext("It has stopped, since its latest attempts all failed. The reasons are below.")
        if job.children and acted:
            below = lineage.live_descendants(acted)
            if problem := cancel_children(acted):
                obstacle = job.children_problem = problem
            log_cancels(request, canceled_among(below))
        return Done(obstacle, then=job.sign(request.user))

    def _remaining(self, request: HttpRequest, job: BulkJob) -> Iterator[tuple[int, WorkflowRun | None]]:
        runs = self.get_queryset(request).defer("payload_json", "result_json", "error")
        for pks in chunks(list(job.pks), 100):
            found = runs.in_bulk(pks)
            yield from ((pk, found.get(pk)) for pk in pks)

    def _act(self, request: HttpRequest, kind: type[Action], run: WorkflowRun | None) -> str | None:
        if run is None:  # pruned since the confirmation
            return None
        if not self.has_action_permission(request, kind.name, run):
            raise WorkflowError(gettext("You have no permission to do that to this run."))
        action = kind(run)
        if not action.is_possible():
            return None
        try:
            done = action.perform({})
        except ImproperlyConfigured as error:
            raise WorkflowError(str(error)) from error
        except WorkflowError:
            # Someone else may have dealt with it this very moment.
            if (now := self.get_queryset(request).filter(pk=run.pk).first()) and kind(now).is_possible():
                raise
            return None
        if done.level != messages.SUCCESS:
            return None
        self.log_change(request, run, done.message)
        log_cancels(request, action.canceled)
        return done.message
