"""The system check of the libraries that this package's modules need."""

from importlib import import_module

from django.core.checks import Error

# The library that each extra installs
LIBRARIES = {"opentelemetry": "opentelemetry-api", "prometheus": "prometheus-client", "sentry": "sentry-sdk"}


def missing_library(extra: str, user: str) -> Error | None:
    try:
        import_module(f"{__package__}.{extra}")
    except ImportError:
        hint = f"Install it: pip install 'django-workflow-app[{extra}]'"
        return Error(f"{user} needs the library {LIBRARIES[extra]}.", hint, id="workflow_app.E050")
    return None
