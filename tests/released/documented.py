"""Picks, from all the facts about a release, those that its manual shows. The rest may change."""

import re

# These pages are about the internals.
FOR_CONTRIBUTORS = {"contributing.md", "engine.md"}
# The manual has these words, but for something else.
HOMONYMS = {
    "workflow_app.FlowControl": {"value"},
    "workflow_app.Schedule": {"options"},
    "workflow_app.StepSettings": {"flow_key", "flow_keys"},
    "workflow_app.WorkflowView": {"post"},
    "workflow_app.steps": {"Step()"},
    "workflow_app.steps.Step": {"kind", "read", "settings"},
    "workflow_app.testing": {"Run()"},
}


def documented(facts, docs):
    """``docs`` is the folder of the release's manual."""
    pages = "\n".join(page.read_text() for page in docs.glob("*.md") if page.name not in FOR_CONTRIBUTORS)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", pages, re.DOTALL))
    words = set(re.findall(r"\w+", code))
    client = (docs / "reference.md").read_text().partition("## Client")[2].partition("\n## ")[0]
    kept = {}
    for name, each in facts.items():
        if name.startswith("workflow_app"):
            if _is_shown(name, code, words):
                kept[name] = _shown_members(name, each, words)
        elif method := re.fullmatch(r"value of Client\.(\w+)\(\)", name):
            [row] = re.findall(rf"^\| `{method[1]}\(.*", client, re.MULTILINE)
            fields = set(re.findall(r"`(\w+)`", row))
            kept[name] = [fact for fact in each if set(re.findall(r"\w+", _subject(fact))) <= fields]
        elif not name.startswith("url ") or name.removeprefix("url ") in code:
            kept[name] = each
    return kept


def _is_shown(name, code, words):
    *owner, last = name.removesuffix("()").split(".")
    homonyms = HOMONYMS.get(".".join(owner), set())
    if homonyms & {last, name.rpartition(".")[2]} or not {*owner, last} <= words:
        return False
    # Users only receive the values whose constructor the manual never calls.
    is_constructor = name.endswith("()") and last[0].isupper() and owner[-1] != "steps"
    return not is_constructor or bool(re.search(rf"(?<!class )\b{last}\(", code))


def _shown_members(name, facts, words):
    # The manual makes the record models public as a whole, and a call's facts are its parameters.
    if name.endswith("()") or name.startswith("workflow_app.models."):
        return facts
    shown = words - HOMONYMS.get(name, set())
    return [fact for fact in facts if fact == "is frozen" or _subject(fact) in shown]


def _subject(fact):
    """The member, field or class that the fact is about."""
    return re.split("[ :]", fact.removeprefix("subclass of "))[0]
