"""Gives each example a page in the MkDocs site, since the manual's links to `../examples` lead out of it."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

EXAMPLES = Path(__file__).parents[1] / "examples"


def on_files(files: Files, config: Any) -> Files:
    for example in sorted(EXAMPLES.glob("*.py")):
        content = f"# {example.name}\n\n```python\n{example.read_text()}```\n"
        page = f"example-{example.stem}.md"
        files.append(File.generated(config, page, content=content, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"\]\(\.\./examples/(\w+)\.py\)", r"](example-\1.md)", markdown)
