import json
import os

from project.settings import INSTALLED_APPS, MIDDLEWARE, STATIC_URL, TEMPLATES  # noqa: F401

INSTALLED_APPS = [app for app in INSTALLED_APPS if not app.startswith("project.")]
DATABASES = {"default": json.loads(os.environ["RELEASED_DATABASE"])}
ROOT_URLCONF = "tests.released.project.workflows"
ALLOWED_HOSTS = ["testserver"]
SECRET_KEY = "only-for-tests"
TIME_ZONE = "UTC"
WORKFLOW = {
    "BROKER": "embedded",
    "BASE_URL": "http://testserver",
    "API_TOKEN": "only-for-tests-" * 3,
    # A new worker waits for half a lease before it takes over the messages of a dead one.
    "LEASE": 5,
}
STORAGES = {
    "staticfiles": {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"},
    "values": {"BACKEND": "django.core.files.storage.FileSystemStorage", "OPTIONS": {"location": "values"}},
}
_BACKEND = {"BACKEND": "workflow_app.tasks.WorkflowBackend"}
TASKS = {
    "default": _BACKEND,
    "hasty": {**_BACKEND, "OPTIONS": {"retries": 1, "retry_delay": "0"}},
    # The first retry comes at once, the second after half an hour, and the third after an hour.
    "patient": {**_BACKEND, "OPTIONS": {"retries": 3, "retry_delay": "1800000 * retried"}},
}
