"""``python -m tests.simulation``: the long simulation, on a throwaway copy of DATABASE_URL's database."""

import argparse
import os
import secrets
import sys
import time

import django
from django.db import connection
from django.test.utils import setup_databases, setup_test_environment, teardown_databases


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--examples", type=int, help="random scenarios (default: 1000, or 600 for a bug)")
    parser.add_argument("--seed", type=int, help="repeat an earlier search (default: a new one)")
    parser.add_argument("--seconds", type=float, default=600, help="start no random scenario after this long")
    parser.add_argument("--no-shrink", action="store_true", help="report a broken scenario as it was found")
    parser.add_argument("--no-sweep", action="store_true", help="skip the fault at each commit and publish")
    parser.add_argument("--planted", action="store_true", help="plant bugs, and fail unless each is caught")
    return parser.parse_args()


def simulate(arguments):
    from . import operators, search
    from .scenarios import Fault, Mode, Scenario

    seed = secrets.randbelow(10**6) if arguments.seed is None else arguments.seed
    print(f"Seed {seed}, on {connection.display_name}", flush=True)
    started = time.monotonic()
    counts = search.at_random(
        examples=arguments.examples or 1000,
        seed=seed,
        shrink=not arguments.no_shrink,
        seconds=arguments.seconds,
    )
    operators.at_random((arguments.examples or 1000) // 4, seed, counts)
    for mode in () if arguments.no_sweep else Mode:
        for fault in (Fault.CRASH_BEFORE_COMMIT, Fault.CRASH_AFTER_COMMIT, Fault.PUBLISH_UNCONFIRMED):
            counts += search.at_each_opportunity(Scenario(mode, [search.EVERY_KIND], workers=1), fault)
    for name, count in sorted(counts.items()):
        print(f"{count:>9,}  {name}")
    print(f"Every guarantee held ({time.monotonic() - started:.0f} s).")
    return True


def plant(arguments):
    from .planted import catch_all

    return catch_all(arguments.examples or 600, arguments.seed or 0)


def main():
    arguments = parse_arguments()
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    setup_test_environment(debug=False)
    databases = setup_databases(verbosity=0, interactive=False, serialized_aliases=())
    try:
        return (plant if arguments.planted else simulate)(arguments)
    finally:
        teardown_databases(databases, verbosity=0)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
