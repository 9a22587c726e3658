import re
import subprocess
import sys
import zipfile

from ..manual.pages import README, ROOT
from ..manual.walk import Reader

TYPED = """
from workflow_app import WorkflowContext, WorkflowView, job


class Typed(WorkflowView):
    def workflow(self, context: WorkflowContext) -> None:
        reveal_type(context.run("count", lambda: [1]))
        context.sleep("nap", None)


Typed.trigger({}, retrys=1)


@job(retries=1)
def send(invoice: int, *, copy: bool = False) -> None: ...


send.using(delay="1m").enqueue(7, copy=True)
send.enqueue("seven")
send.using(delay="1m").enqueue(7, copies=2)
"""
JOB = """
from workflow_app import job


@job
def double(number):
    return 2 * number
"""


def test_the_wheel_holds_the_whole_app_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    listing = ["git", "ls-tree", "-r", "--name-only", "HEAD", "workflow_app"]
    assert packed == set(subprocess.check_output(listing, cwd=ROOT, text=True).splitlines())
    for part in ("py.typed", "migrations/0001", "templates/", "static/"):
        assert any(name.startswith(f"workflow_app/{part}") for name in packed)


def test_the_readme_works_from_the_wheel_and_mypy_knows_its_types(wheel, new_environment, tmp_path):
    reader = Reader(tmp_path, new_environment(), wheel)
    reader.follow(README)

    (tmp_path / "typed.py").write_text(TYPED)
    report = reader.shell(
        f"{sys.executable} -m mypy --python-executable {reader.programs}/python typed.py", 1
    )
    assert 'Revealed type is "list[int]"' in report.replace("builtins.", "")
    assert 'Argument 2 to "sleep"' in report
    assert 'Unexpected keyword argument "retrys"' in report
    assert len(re.findall('error: .*"enqueue"', report)) == 2
    report = reader.shell(f"npx --yes pyright@1.1 --pythonpath {reader.programs}/python typed.py", 1)
    wrong = [
        number
        for number, line in enumerate(TYPED.splitlines(), 1)
        if re.search("None\\)|retrys|seven|copies", line)
    ]
    assert sorted({int(each) for each in re.findall(r"typed.py:(\d+):\d+ - error", report)}) == wrong, report


def test_a_job_needs_only_the_app_and_a_worker(wheel, new_environment, tmp_path):
    reader = Reader(tmp_path, new_environment(), wheel)
    reader.shell(f"pip install -q {wheel} && django-admin startproject mysite .")
    (tmp_path / "mysite" / "jobs.py").write_text(JOB)
    reader.shell(
        "echo 'INSTALLED_APPS += [\"workflow_app\"]' >> mysite/settings.py && python manage.py migrate"
    )

    reader.shell("python manage.py shell -c 'from mysite.jobs import double; double.enqueue(21)'")

    assert ": succeeded after" in reader.shell("python manage.py workflow_worker --burst")


def test_the_readme_works_from_a_git_url(new_environment, tmp_path):
    Reader(tmp_path, new_environment(), f"git+file://{ROOT}").follow(README)
