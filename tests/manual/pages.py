"""Reads the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))


def blocks(page):
    """Each fenced block, as its language and its text."""
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def python_code(page):
    return "\n\n".join(text for language, text in blocks(page) if language == "python")
