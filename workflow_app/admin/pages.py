"""What the admin's pages share: their URLs, frame and permissions, and how they show what is stored."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.contrib.admin.templatetags.admin_urls import admin_urlname
from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.core.paginator import Page, Paginator
from django.db import models
from django.db.models import Case, Expression, F, TextField, When
from django.db.models.expressions import RawSQL
from django.db.models.functions import Left, Length, Right
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.formats import date_format, number_format
from django.utils.html import format_html, format_html_join
from django.utils.http import urlencode
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..client.reasons import local_time
from ..codecs import chain, encryption
from ..codecs.chain import open_output
from ..conf import conf
from ..exceptions import WorkflowError
from ..execution.broker import broker_class
from ..host.database import chunks
from ..host.machine_views import non_atomic
from ..models import EngineRun, WorkflowRun
from ..protocol import headers as h
from ..protocol import values
from ..protocol.history import EVENT_WAITS, StepEntry, to_base64
from ..records.rows import step_output
from .once import REPEATED, Done, Stale, new_ticket, once, ticket_of

Runs = models.QuerySet[WorkflowRun]

# The errors that an operator is shown: of the broker, of the settings, or of refused input
FAULTS = (WorkflowError, ImproperlyConfigured, ValueError)
MAX_CHANGES = 10
# What a link to a run needs
LINK_COLUMNS = ("run_id", "state", "workflow", "parent", "origin")
# Levels of JSON that are unfolded at first, and that can be folded at all
OPEN_DEPTH = 2
MAX_DEPTH = 12

# Unicode's bidirectional controls, which reorder the text that follows them
_REORDERING = re.compile("[\u202a-\u202e\u2066-\u2069]")


class Pages(admin.ModelAdmin):  # type: ignore[type-arg]
    """Nobody edits a row here: each change goes through the broker, and has a permission of its own."""

    # Names the permissions and the folder of templates, also where a proxy model is registered
    _model_name: str

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_add_permission = has_delete_permission = has_change_permission

    def _may(self, request: HttpRequest, name: str) -> bool:
        user: Any = request.user
        return bool(user.has_perm(f"workflow_app.{name}_{self._model_name}"))

    def _require(self, request: HttpRequest, *names: str) -> None:
        if not (self.has_view_permission(request) and all(self._may(request, name) for name in names)):
            raise PermissionDenied

    def _render(self, request: HttpRequest, template: str, /, **context: Any) -> TemplateResponse:
        request.current_app = self.admin_site.name
        context = {
            **self.admin_site.each_context(request),
            "opts": self.opts,
            "ticket": new_ticket(),
            **context,
        }
        return TemplateResponse(request, f"admin/workflow_app/{self._model_name}/{template}.html", context)

    def _redirect(self, request: HttpRequest, message: object, level: int, *page: Any) -> HttpResponse:
        self.message_user(request, str(message), level)
        return HttpResponseRedirect(self._url(*page))

    def _act_once(self, request: HttpRequest, ticket: str, act: Callable[[], Done]) -> HttpResponse:
        done, is_new = once(request, ticket, act)
        self.message_user(request, done.message if is_new else f"{done.message} {REPEATED}", done.level)
        return HttpResponseRedirect(done.then)

    def _path(self, route: str, view: Any, page: str, match: Callable[..., URLPattern] = path) -> URLPattern:
        # ATOMIC_REQUESTS would put the broker's call off until the commit, but the page needs its answer.
        view = non_atomic(self.admin_site.admin_view(view))
        return match(route, view, name=f"{self.opts.app_label}_{self.opts.model_name}_{page}")

    def _url(self, page: str, *args: object) -> str:
        return reverse(
            admin_urlname(self.opts, SafeString(page)), args=args, current_app=self.admin_site.name
        )


class RunPages(Pages):
    _model_name = "workflowrun"

    def has_action_permission(self, request: HttpRequest, name: str, obj: WorkflowRun) -> bool:
        return self._may(request, "pause" if name == "unpause" else name)

    def _confirmation(
        self,
        request: HttpRequest,
        make_form: Callable[[Any, str], forms.Form],
        act: Callable[[forms.Form], Done],
        state: Callable[[], str | None] = str,
        **context: Any,
    ) -> HttpResponse:
        """A form for the state that its ticket names. If it is refused, it comes back with its data.

        ``state`` gives the present one, or ``None`` if the action no longer applies.
        """
        ticket, data, problem = ticket_of(request, state), None, ""
        if request.method == "POST":
            data = request.POST
            try:
                return self._act_once(request, ticket, lambda: act(make_form(data, ticket.partition(".")[2])))
            except forms.ValidationError:
                pass
            except Stale as error:
                if (now := state()) is None:
                    self.message_user(request, str(error), messages.WARNING)
                    return HttpResponseRedirect(context["back_url"])
                ticket, problem = new_ticket(now), str(error)
            except FAULTS as error:
                problem = str(error)
        form = make_form(data, ticket.partition(".")[2])
        return self._render(request, "confirm", form=form, ticket=ticket, problem=problem, **context)


def cleaned(form: forms.Form) -> dict[str, Any]:
    if not form.is_valid():
        raise forms.ValidationError("")
    return form.cleaned_data


def engine_row(run: WorkflowRun) -> EngineRun | None:
    """The engine's own, for what the records do not know."""
    rows = EngineRun.objects.filter(run_id=run.run_id, created_ms=run.created_ms or 0)
    return rows.defer("result", "attempts").first() if broker_class().is_local else None


def log_cancels(request: HttpRequest, runs: Sequence[WorkflowRun]) -> None:
    """The history of a run that was canceled with an ancestor says who did it."""
    user: Any = request.user
    for some in chunks(runs, 100):
        LogEntry.objects.log_actions(user.pk, some, CHANGE, _("Canceled together with a run above it."))


def paginate(request: HttpRequest, items: Any, size: int) -> "Page[Any]":
    return Paginator(items, size).get_page(request.GET.get("page"))


def latest_changes(model: type[models.Model], **lookups: Any) -> list[LogEntry]:
    """The admin's newest log entries, for a page whose subjects have no history page."""
    entries = LogEntry.objects.filter(content_type=get_content_type_for_model(model), **lookups)
    return list(entries.select_related("user").order_by("-id")[:MAX_CHANGES])


def state_badge(run: Any) -> tuple[str, object]:
    """The colour and the label of a record that has been given its ``condition``."""
    if run.condition == "canceling":
        return "canceled", _("canceling")
    if run.condition in ("timed_out", "run_paused"):
        return "warning", _("undoing") if run.condition == "timed_out" else _("paused")
    return run.state, WorkflowRun.State(run.state).label


def moment(at: datetime) -> str:
    return " ".join(day_and_time(at))


def day_and_time(at: datetime) -> tuple[str, str]:
    local = local_time(at)
    return date_format(local, "M j, Y,"), date_format(local, "H:i:s T")


def visible(text: str) -> str:
    """Escape the characters that would reorder the text, as JSON and Python do."""
    return _REORDERING.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def isolated(text: str) -> str:
    """Keep a user's right-to-left text from reordering the sentence around it, also in an attribute."""
    if text.isascii():
        return text
    is_right_to_left = any(unicodedata.bidirectional(each) in ("R", "AL", "AN") for each in text)
    return f"\u2068{visible(text)}\u2069" if is_right_to_left else visible(text)


def label_links(labels: str, list_url: str = "") -> SafeString:
    links = ((list_url, urlencode({"label": name}), name) for name in h.read_list(labels))
    return format_html_join(" ", '<a class="wf-label" href="{}?{}">{}</a>', links)


def among(pks: Iterable[int]) -> models.Q:
    """Thousands of ids as literals, since Django would take longer to prepare them than the query takes."""
    return models.Q(pk__in=RawSQL(",".join(f"{pk:d}" for pk in pks) or "NULL", []))


def json_tree(value: Any, depth: int = 0, key: str = "") -> SafeString:
    """JSON whose objects and arrays fold, without a script. ``key`` is HTML."""
    if not (value and isinstance(value, dict | list)) or depth == MAX_DEPTH:
        kind = "text" if isinstance(value, str) else "literal"
        return format_html(
            '<div>{}<span class="wf-json-{}">{}</span></div>', key, kind, visible(values.dumps(value))
        )
    if isinstance(value, dict):
        brackets, size = "{}", ngettext("%d key", "%d keys", len(value))
        label = '<span class="wf-json-key">{}</span>: '
        members = [(format_html(label, visible(values.dumps(name))), item) for name, item in value.items()]
    else:
        brackets, size = "[]", ngettext("%d item", "%d items", len(value))
        members = [(SafeString(), member) for member in value]
    return format_html(
        '<details{}><summary>{}{}<span class="wf-json-folded"> {} {}</span></summary>'
        '<div class="wf-json-members">{}</div>{}</details>',
        " open" if depth < OPEN_DEPTH and len(value) <= 25 else "",
        key,
        brackets[0],
        size % len(value),
        brackets[1],
        format_html_join("", "{}", ((json_tree(member, depth + 1, name),) for name, member in members)),
        brackets[1],
    )


def whole_if_sealed(column: str, part: Expression) -> Case:
    """Select ``part`` of a column, or all of it if it is encrypted, since a part cannot be decrypted."""
    whole = When(**{f"{column}__contains": encryption.MARK}, then=F(column))
    return Case(whole, default=part, output_field=TextField())


def ends_of(column: str, limit: int) -> dict[str, Any]:
    """Annotate the start, the end and the size of a long text, for ``Reader.excerpt``."""
    return {
        f"{column}_start": whole_if_sealed(column, Left(column, limit)),
        f"{column}_end": Right(column, limit // 3),
        f"{column}_size": Length(column),
    }


class Reader:
    """Shows stored values and errors to one user: encrypted ones only if the user may decrypt them."""

    def __init__(self, request: HttpRequest) -> None:
        user: Any = request.user
        self.may_decrypt: bool = user.has_perm("workflow_app.decrypt_workflowrun")

    def text(self, stored: str) -> str:
        return encryption.reveal(stored) if self.may_decrypt else encryption.hide(stored)

    def value(self, stored: str, kind: str, *, fetch: bool = False) -> str:
        """JSON. ``kind`` is that of a step, or else ``payload`` or ``result``."""
        if self.may_decrypt:
            return _opened(stored, kind, fetch)
        if fetch and not conf.ENCRYPTION_KEYS:  # without keys, fetching a file decrypts nothing
            stored = _opened(stored, kind, fetch)
        return encryption.hide(re.sub(encryption.ENVELOPE, f'"{encryption.HIDDEN}"', stored))

    def excerpt(self, row: Any, column: str, limit: int) -> str:
        """A long text loses its middle, and says so: a stack has its frames first, and its cause last."""
        start, end, size = (getattr(row, f"{column}_{part}") for part in ("start", "end", "size"))
        if encryption.MARK in start:
            start = end = self.text(start)
            size = len(start)
        if size <= limit:
            return visible(start)
        gap = ngettext("[… %s character left out …]", "[… %s characters left out …]", size - limit)
        gap %= number_format(size - limit, use_l10n=True, force_grouping=True)
        return visible(f"{start[: limit - limit // 3]}\n{gap}\n{end[-(limit // 3) :]}")


def _opened(stored: str, kind: str, fetch: bool) -> str:
    if kind == "payload" or kind == "result":
        return chain.opened(stored, "payload" if kind == "payload" else "result", fetch=fetch)
    out = open_output(kind, stored, fetch=fetch)
    if out is stored or not chain.is_envelope(stored.encode()):
        return out
    # The output was encrypted when it was recorded, so it has yet to be redacted and made readable.
    return step_output(StepEntry(0, "", kind, 1, to_base64(out.encode()) if kind in EVENT_WAITS else out))
