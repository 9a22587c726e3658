"""Small pieces of HTML. Every value that goes into them is escaped."""

from datetime import datetime
from typing import Any

from django.utils import timezone
from django.utils.formats import date_format
from django.utils.html import format_html, format_html_join
from django.utils.http import urlencode
from django.utils.safestring import SafeString
from django.utils.translation import ngettext

from ..protocol import headers as h
from ..protocol import values

# Levels of JSON that are unfolded at first, and that can be folded at all
OPEN_DEPTH = 2
MAX_DEPTH = 12


def badge(state: str, text: object) -> SafeString:
    return format_html('<span class="wf-badge wf-{}">{}</span>', state, text)


def moment(at: datetime) -> str:
    spelling = "M j, H:i:s" if at.year == timezone.now().year else "M j, Y, H:i"
    return date_format(timezone.localtime(at) if timezone.is_aware(at) else at, spelling)


def label_links(labels: str, list_url: str = "") -> SafeString:
    links = ((list_url, urlencode({"label": name}), name) for name in h.read_list(labels))
    return format_html_join(" ", '<a class="wf-label" href="{}?{}">{}</a>', links)


def json_tree(value: Any, depth: int = 0, key: str = "") -> SafeString:
    """JSON whose objects and arrays fold, without a script. ``key`` is HTML."""
    if not (value and isinstance(value, dict | list)) or depth == MAX_DEPTH:
        kind = "text" if isinstance(value, str) else "literal"
        return format_html('<div>{}<span class="wf-json-{}">{}</span></div>', key, kind, values.dumps(value))
    if isinstance(value, dict):
        brackets, size = "{}", ngettext("%d key", "%d keys", len(value))
        members = [(_key(name), member) for name, member in value.items()]
    else:
        brackets, size = "[]", ngettext("%d item", "%d items", len(value))
        members = [(SafeString(), member) for member in value]
    return format_html(
        '<details{}><summary>{}{}<span class="wf-json-folded"> {} {}</span></summary>'
        '<div class="wf-json-members">{}</div>{}</details>',
        " open" if depth < OPEN_DEPTH and len(value) <= 25 else "",
        key,
        brackets[0],
        size % len(value),
        brackets[1],
        format_html_join("", "{}", ((json_tree(member, depth + 1, name),) for name, member in members)),
        brackets[1],
    )


def _key(name: str) -> SafeString:
    return format_html('<span class="wf-json-key">{}</span>: ', values.dumps(name))
