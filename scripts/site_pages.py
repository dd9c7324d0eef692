"""A MkDocs hook that adds to the site what the manual links to outside ``docs/``.

Pages link by their paths in the checkout, so that they read as well there as on the site.
"""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
OUTSIDE = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    "moempi/data/README.md": "checkout/routing.md",
    "scripts/generate_granite.py": "checkout/generate_granite.md",
    "scripts/train_moe.py": "checkout/train_moe.md",
}
"""The page for each such file."""
_SOURCES = {page: source for source, page in OUTSIDE.items()}


def on_files(files: Files, config: Any) -> Files:
    for source, page in OUTSIDE.items():
        text = (ROOT / source).read_text(encoding="utf-8")
        if source.endswith(".py"):
            text = f"# {source}\n\n```python\n{text}```\n"
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    here = page.file.src_uri
    folder = posixpath.dirname(_SOURCES.get(here, f"docs/{here}"))

    def relink(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(folder, link[0]))
        target = OUTSIDE.get(target, target.removeprefix("docs/"))
        return posixpath.relpath(target, posixpath.dirname(here) or ".")

    return re.sub(r"(?<=\]\()[\w./-]+\.(md|py|png|svg)(?=[#)])", relink, markdown)
