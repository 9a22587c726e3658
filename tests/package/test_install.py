"""The app as a stranger gets it: built from the committed files, and installed in a new environment."""

import subprocess
import sys
import venv
import zipfile

import pytest

from ..manual.pages import ROOT
from ..manual.walk import follow_readme

TYPED = """
from workflow_app import WorkflowContext, WorkflowView


class Typed(WorkflowView):
    def workflow(self, context: WorkflowContext) -> None:
        reveal_type(context.run("count", lambda: [1]))
        context.sleep("nap", None)


Typed.trigger({}, retrys=1)
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./clone"], cwd=folder, check=True
    )
    [wheel] = folder.glob("*.whl")
    return wheel


@pytest.fixture
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, with_pip=True)
    return folder / "bin"


def test_the_wheel_holds_the_whole_app_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    listing = ["git", "ls-tree", "-r", "--name-only", "HEAD", "workflow_app"]
    assert packed == set(subprocess.check_output(listing, cwd=ROOT, text=True).splitlines())
    for part in ("py.typed", "migrations/0001", "templates/", "static/"):
        assert any(name.startswith(f"workflow_app/{part}") for name in packed)


def test_the_readme_works_from_the_wheel_and_mypy_knows_its_types(wheel, programs, tmp_path):
    shell = follow_readme(tmp_path, programs, wheel)

    (tmp_path / "typed.py").write_text(TYPED)
    report = shell(f"{sys.executable} -m mypy --python-executable {programs}/python typed.py").stdout
    assert 'Revealed type is "list[int]"' in report.replace("builtins.", "")
    assert 'Argument 2 to "sleep"' in report
    assert 'Unexpected keyword argument "retrys"' in report


def test_the_readme_works_from_a_git_url(programs, tmp_path):
    follow_readme(tmp_path, programs, f"git+file://{ROOT}")
