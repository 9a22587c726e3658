"""Runs this app and its peers alternately, and prints medians and ratios. Linux only.

python -m tests.benchmarks [--rounds N] [--database sqlite|postgresql] [GROUP...]
"""

import argparse
from contextlib import ExitStack

from . import groups_alone, groups_peers  # noqa: F401
from .harness import GROUPS, Bench, install_peers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "groups", nargs="*", metavar="GROUP", help=f"Of {', '.join(GROUPS)}. By default, all."
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--database", choices=["sqlite", "postgresql"], action="append")
    options = parser.parse_args()
    if unknown := set(options.groups) - GROUPS.keys():
        parser.error(f"unknown group {unknown.pop()!r}: choose from {', '.join(GROUPS)}")
    install_peers()
    print("| Work | Database | This app | Compared with | Ratio |\n|-|-|-|-|-|")
    for database in options.database or ["sqlite", "postgresql"]:
        with ExitStack() as resources:
            bench = Bench(database, options.rounds, resources)
            for name in options.groups or GROUPS:
                measure, databases = GROUPS[name]
                if database in databases:
                    measure(bench)


if __name__ == "__main__":
    main()
