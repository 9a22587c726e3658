"""Reads the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
CHANGELOG = ROOT / "CHANGELOG.md"
DOCS = ROOT / "docs"
PAGES = sorted(DOCS.glob("*.md"))
# Each of these builds on the tutorial's project. tests/package follows them word for word.
RECIPES = [
    DOCS / f"{name}.md"
    for name in ("agent-loop", "batches", "incoming-webhook", "moving-from-celery", "deploying")
]
TUTORIAL = DOCS / "tutorial.md"


_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def prose(page):
    return _BLOCK.sub("", page.read_text())


def blocks(page):
    """Each fenced block, as its language and its text."""
    return _BLOCK.findall(page.read_text())


def python_code(page):
    return "\n\n".join(text for language, text in blocks(page) if language == "python")
