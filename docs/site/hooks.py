"""Lets MkDocs build the pages as they are written for reading in the repository."""

import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[2]
# A link from a page to a file of the repository, which the site shows as a page of its own
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)")
# The files at the repository's top that are pages of the manual, with their names in the site
TOP_PAGES = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md"}


def readme():
    return (ROOT / "README.md").read_text()


def on_config(config):
    config.nav = [{"Overview": "index.md"}]
    for section in readme().partition("\n## Manual\n")[2].split("\n### ")[1:]:
        pages = re.findall(r"^\| \[(.*?)\]\((?:docs/)?(.*?)\)", section, re.MULTILINE)
        config.nav.append({section.partition("\n")[0]: [{title: path} for title, path in pages]})


def on_files(files, config):
    linked = {path for page in files.documentation_pages() for path in OUTSIDE.findall(page.content_string)}
    for path, page in TOP_PAGES.items():
        files.append(File.generated(config, page, content=(ROOT / path).read_text().replace("](docs/", "](")))
    for path in linked - TOP_PAGES.keys():
        if (source := ROOT / path).is_file():  # If not, MkDocs reports the link.
            text = source.read_text()
            if source.suffix != ".md":
                text = f"# {path}\n\n````{source.suffix[1:]}\n{text}````\n"
            files.append(
                File.generated(config, page_of(path), content=text, inclusion=InclusionLevel.NOT_IN_NAV)
            )


def on_page_markdown(markdown, **_):
    return OUTSIDE.sub(lambda link: f"]({page_of(link[1])}", markdown)


def page_of(path):
    return TOP_PAGES.get(path, f"source/{path.removesuffix('.md')}.md")
