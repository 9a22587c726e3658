"""The demo project's settings, for tests. DATABASE_URL chooses the database."""

import os
import tempfile
from pathlib import Path

from project.settings import *  # noqa: F403
from project.settings import DATABASES

# A developer's own account must not be reached from a test.
for name in [name for name in os.environ if name.startswith(("QSTASH_", "UPSTASH_"))]:
    del os.environ[name]

if DATABASES["default"]["ENGINE"].endswith("sqlite3"):
    # A file, so that other threads and processes can open it.
    DATABASES["default"]["TEST"] = {
        "NAME": str(Path(tempfile.gettempdir(), f"workflow-app-{os.getpid()}.sqlite3"))
    }

SECRET_KEY = "only-for-tests"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
SHOP_PAYMENT_SECONDS = 0
WORKFLOW = {}
