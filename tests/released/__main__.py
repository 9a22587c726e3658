"""Adds a release's folder, made by the release's own code: ``python -m tests.released VERSION SOURCE``."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from ..support.postgres import Postgres
from ..support.processes import ROOT, database_settings
from .documented import documented
from .running import HERE, run_script

parser = argparse.ArgumentParser(prog="python -m tests.released", description=__doc__)
parser.add_argument("version", help="The name of the new folder, such as 0.2.0.")
parser.add_argument("source", help="A checkout of the release, or its commit or tag.")
arguments = parser.parse_args()
release, checkout = HERE / arguments.version, Path(arguments.source, "workflow_app")
if release.exists():
    parser.error(f"{release} exists. To make it again, delete it first.")

with tempfile.TemporaryDirectory() as code, Postgres("fsync=off") as server:
    # The package and its manual alone, since a checkout's own tests would hide these.
    if checkout.is_dir():
        Path(code, "workflow_app").symlink_to(checkout.resolve())
        Path(code, "docs").symlink_to(checkout.resolve().with_name("docs"))
    else:
        archive = subprocess.run(
            ["git", "archive", arguments.source, "workflow_app", "docs"], cwd=ROOT, stdout=subprocess.PIPE
        )
        if archive.returncode:
            parser.error(f"{arguments.source} is neither a checkout nor a commit of this project.")
        subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
    release.mkdir()
    run_script("make_runs", release, code=code)
    run_script("make_runs", release, database_settings(server.url()), code)
    interface = documented(run_script("interface", release, code=code), Path(code, "docs"))

lines = [f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in interface.items()]
(release / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
print(f"Wrote {release}.")
