site_name: workflow_app
site_dir: build/site
use_directory_urls: false
strict: true
# It adds the changelog, makes the README the first page, and the README's list of pages the navigation.
hooks: [docs/site/hooks.py]
exclude_docs: |
  site/hooks.py
  __pycache__/
theme:
  name: readthedocs
extra_css: [site/tables.css]
markdown_extensions:
  - toc:
      permalink: true
validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn
