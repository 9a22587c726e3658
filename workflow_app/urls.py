"""``include("workflow_app.urls")`` mounts the embedded engine's HTTP side, and the way to jobs for QStash."""

from django.urls import include, path, re_path

from .engine.api import operations
from .engine.api.operations import resource
from .views import Gateway

app_name = "workflow_app"

_failed_runs = resource(GET=operations.list_failed, DELETE=operations.discard)
_api = [
    path("publish/<path:url>", resource(POST=operations.publish)),
    path("batch", resource(POST=operations.publish)),
    path("trigger/<path:url>", resource(POST=operations.trigger)),
    path("batch/trigger", resource(POST=operations.trigger)),
    path("wait/<path:event_id>", resource(POST=operations.wait)),
    # An event's id may hold slashes, so a run's is told by its prefix.
    re_path(r"^notify/(?:(?P<run_id>wfr_[^/]+)/)?(?P<event_id>.+)$", resource(POST=operations.notify)),
    path("waiters/<path:event_id>", resource(GET=operations.waiters)),
    path("workflows/hooks/<owner>/<run_id>/<event_id>", operations.webhook, name="webhook"),
    path("workflows/runs", resource(DELETE=operations.cancel)),
    path("workflows/runs/<run_id>", resource(GET=operations.history, DELETE=operations.end)),
    path("workflows/logs", resource(GET=operations.logs)),
    path("workflows/events", resource(GET=operations.logs)),
    re_path(
        r"^workflows/dlq/(?P<action>resume|restart)(?:/(?P<dlq_id>[^/]+))?$", resource(POST=operations.retry)
    ),
    path("workflows/dlq", _failed_runs),
    path("workflows/dlq/<dlq_id>", _failed_runs),
    # Where the official SDK lists failed runs
    path("dlq", resource(GET=operations.list_failed)),
    path("flowControl", resource(GET=operations.list_keys)),
    path("flowControl/<key>", resource(GET=operations.show_key)),
    re_path(r"^flowControl/(?P<key>[^/]+)/(?P<action>pause|resume)$", resource(POST=operations.pause)),
    path("flowControl/<key>/pin", resource(POST=operations.pin)),
    path("flowControl/<key>/unpin", resource(POST=operations.unpin)),
    re_path("", resource()),
]

urlpatterns = [path("v2/", include(_api)), path("run/<name>/", Gateway.as_view(), name="named")]
