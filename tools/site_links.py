"""An MkDocs hook that adds the files outside docs/ that pages link to, under `repository/` in the site.

So a link such as `../bench/README.md` works both on a repository's web page and in the site. A link to a
missing file is left as it is, for MkDocs to report.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

FOLDER = "repository"
IMAGES = (".gif", ".jpeg", ".jpg", ".png", ".svg")

# The path in a relative inline link, without its anchor.
_LINK = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#\s])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the changelog, and every file that can be reached by following links."""
    docs = Path(config.docs_dir).resolve()
    pending = [docs.parent / "CHANGELOG.md", *(docs / page.src_uri for page in files.documentation_pages())]
    seen = set()
    while pending:
        path = pending.pop()
        if path in seen:
            continue
        seen.add(path)
        if not path.is_relative_to(docs):
            uri, content = _uri(path, docs), _content(path, docs)
            files.append(File.generated(config, uri, content=content, inclusion=InclusionLevel.NOT_IN_NAV))
        if path.suffix == ".md":
            links = _LINK.findall(path.read_text(encoding="utf-8"))
            pending += filter(None, (_target(path, link, docs) for link in links))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Point each link at its target's place in the site."""
    docs, uri = Path(config.docs_dir).resolve(), page.file.src_uri
    path = docs.parent / uri.removeprefix(f"{FOLDER}/") if page.file.generated_by else docs / uri
    if not path.is_file():  # a listing of source code, which has no links
        return markdown

    def moved(link: re.Match[str]) -> str:
        target = _target(path, link[0], docs)
        return posixpath.relpath(_uri(target, docs), posixpath.dirname(uri) or ".") if target else link[0]

    return _LINK.sub(moved, markdown)


def _target(page: Path, link: str, docs: Path) -> Path | None:
    """The file of the repository that a link leads to, if there is one."""
    target = (page.parent / link).resolve()
    return target if target.is_relative_to(docs.parent) and target.is_file() else None


def _uri(path: Path, docs: Path) -> str:
    if path.is_relative_to(docs):
        return path.relative_to(docs).as_posix()
    uri = f"{FOLDER}/{path.relative_to(docs.parent).as_posix()}"
    return uri if path.suffix in (".md", *IMAGES) else f"{uri}.md"


def _content(path: Path, docs: Path) -> str | bytes:
    """Markdown and images stay as they are. Any other file becomes a listing."""
    if path.suffix in (".md", *IMAGES):
        return path.read_bytes()
    name, text = path.relative_to(docs.parent).as_posix(), path.read_text(encoding="utf-8")
    fence = "`" * max(map(len, ["``", *re.findall("`+", text)])) + "`"
    return f"# `{name}`\n\n{fence}{path.suffix[1:]}\n{text}\n{fence}\n"
