"""Follows "In your own project" of the README, word for word, in an empty folder."""

import os
import re
import subprocess

from .pages import README, blocks

_ADMIN = """
from django.contrib.auth.models import User
from django.test import Client
from workflow_app.models import WorkflowRun

browser = Client(headers={"host": "127.0.0.1"})
browser.force_login(User.objects.create_superuser("admin"))
assert "wfr_order-1" in browser.get("%(url)s").text
page = browser.get(f"%(url)s{WorkflowRun.objects.get(run_id='wfr_order-2').pk}/", follow=True)
assert "KeyError" in page.text
print(*WorkflowRun.objects.order_by("id").values_list("state", "result_json"))
"""


def follow_readme(folder, programs, source=None):
    """``programs`` is a virtual environment's bin folder. Without a ``source``, it has the app already."""
    unset = ("DJANGO_SETTINGS_MODULE", "DATABASE_URL", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment["PATH"] = f"{programs}{os.pathsep}{environment['PATH']}"

    def shell(command, stdin=None):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 600}
        return subprocess.run(command, shell=True, cwd=folder, env=environment, input=stdin, **options)

    first_screen, example, *rest = blocks(README)
    assert "make demo" in first_screen[1]
    for language, text in [rest[0], example, *rest[1:]]:
        if language == "python":
            with open(folder / text.splitlines()[0].removeprefix("# "), "a") as file:
                file.write(f"\n{text}")
            continue
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.MULTILINE):
            if command.startswith("pip install"):
                if source is None:
                    continue
                command = command.replace("/path/to/workflow_app", str(source))
            done = shell(command)
            assert done.returncode == (1 if "failed" in shown else 0), f"{command}\n{done.stdout}"
            assert set(shown.splitlines()) <= set(done.stdout.splitlines()), f"{command}\n{done.stdout}"

    [url] = re.findall(r"<http://127.0.0.1:8000(/.*?)>", README.read_text())
    admin = shell("python manage.py shell", _ADMIN % {"url": url})
    assert """('succeeded', '{"paid":24}') ('failed', '') ('succeeded', '{"paid":48}')""" in admin.stdout, (
        admin.stdout
    )
    return shell
