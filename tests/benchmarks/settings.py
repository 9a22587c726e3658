"""A production-like project: no debug cursor, records on, and the same durability as the peer."""

import os

from project.settings import *  # noqa: F403
from project.settings import DATABASES

DEBUG = False
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "tests.benchmarks.workflows"
WORKFLOW = {"BROKER": "embedded"}
if "BENCH_KEEP" in os.environ:
    WORKFLOW["KEEP"] = os.environ["BENCH_KEEP"]

DATABASES["default"]["CONN_MAX_AGE"] = 60
if DATABASES["default"]["ENGINE"].endswith("sqlite3"):
    DATABASES["default"]["OPTIONS"]["init_command"] += "; PRAGMA synchronous=FULL"
