import re
from html.parser import HTMLParser

import pytest
from django.contrib.auth.models import Permission
from django.test import Client
from django.urls import reverse

from tests.records.scenes import record
from workflow_app.client import steering
from workflow_app.exceptions import BrokerError

_VOID = {"input", "br", "link", "meta", "img"}


class Page(HTMLParser):
    """A response as a reader sees it."""

    def __init__(self, response):
        super().__init__()
        self.response, self.html = response, response.content.decode()
        self.tags, self._open, self._texts = [], [], []
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag not in _VOID:
            self._open.append({tag, f"#{dict(attributes).get('id')}"})

    def handle_endtag(self, tag):
        if tag not in _VOID:
            assert tag in self._open.pop(), f"</{tag}> closes another element"

    def handle_data(self, data):
        self._texts.append((set().union(*self._open), data))

    def text(self, within="#main"):
        """The text inside a tag, or an element given as ``#id``."""
        return re.sub(r"\s+", " ", "".join(text for around, text in self._texts if within in around)).strip()

    @property
    def links(self):
        return [re.sub("[?&]ticket=.*", "", each["href"]) for tag, each in self.tags if tag == "a"]

    def link(self, part):
        """The whole address of the one link that has this in it."""
        [found] = {each["href"] for tag, each in self.tags if tag == "a" and part in each["href"]}
        return found

    @property
    def hidden(self):
        return {each["name"]: each["value"] for _, each in self.tags if each.get("type") == "hidden"}

    @property
    def dots(self):
        """The state that each step of the timeline is drawn in."""
        classes = [attributes.get("class", "") for _, attributes in self.tags if "title" in attributes]
        return [each.removeprefix("wf-dot wf-") for each in classes if each.startswith("wf-dot")]

    @property
    def run_ids(self):
        return [run.run_id for run in self.response.context["cl"].result_list]


class Operator:
    def __init__(self, user):
        self.user, self.client = user, Client()
        self.client.force_login(user)

    def url(self, page, run_id=None, *more):
        args = [record(run_id).pk, *more] if run_id else []
        return reverse(f"admin:workflow_app_workflowrun_{page}", args=args)

    def open(self, page, run_id=None, /, **query):
        return _page(self.client.get(self.url(page, run_id), query))

    def list(self, **query):
        return self.open("changelist", **query)

    def run(self, run_id, **query):
        return self.open("change", run_id, **query)

    def follow(self, url):
        return _page(self.client.get(url))

    def send(self, page, **data):
        """Send that page's form."""
        url = page.response.wsgi_request.get_full_path()
        return _page(self.client.post(url, {**page.hidden, **data}, follow=True))

    def confirm(self, action, run_id, **data):
        return _page(self.client.post(self.url(action, run_id), data, follow=True))


def _page(response):
    assert response.status_code == 200
    return Page(response)


@pytest.fixture
def operator(admin_user):
    return Operator(admin_user)


@pytest.fixture
def staff(django_user_model):
    """Makes an operator who has only these permissions."""

    def make(*names):
        user = django_user_model.objects.create(username="-".join(["staff", *names]), is_staff=True)
        user.user_permissions.set(Permission.objects.get(codename=f"{name}_workflowrun") for name in names)
        return Operator(user)

    return make


@pytest.fixture
def outage_at_the_children(monkeypatch):
    """The first cancel of descendants fails."""

    def fail(*args, **kwargs):
        patch.undo()
        raise BrokerError("The broker is down.")

    with monkeypatch.context() as patch:
        patch.setattr(steering, "cancel_families", fail)
        yield
