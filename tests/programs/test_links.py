"""The links, anchors and file names in the docs lead somewhere, and the README reaches every page.

The checks read only the source tree, so links to other sites are not followed. They parse a subset
of Markdown: `#` headings, fenced and inline code, and inline, reference and HTML links.
"""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import unquote

import pytest

from harness import ROOT

FENCED_CODE = re.compile(r"^ *(`{3,}|~{3,}).*?^ *\1[`~]* *$", re.M | re.S)
# Inline code may wrap onto the next line, but does not outlast its paragraph.
INLINE_CODE = re.compile(r"(?<!`)(`+)(?!`)((?:(?!\n\n).)+?)(?<!`)\1(?!`)", re.S)
HEADING = re.compile(r"^#{1,6} +(.*?)(?: +#+)? *$", re.M)
HTML_ANCHOR = re.compile(r"""<\w+ [^>]*?\b(?:id|name)=["']([^"']+)""")
LINK_TARGETS = (
    re.compile(r"\]\(\s*<?([^\s)>]*)"),  # [text](target) and ![text](target)
    re.compile(r"^ *\[[^^\]][^\]]*\]: +<?([^\s>]+)", re.M),  # [label]: target
    re.compile(r"""<\w+ [^>]*?\b(?:href|src)=["']([^"']+)"""),
)
EXTERNAL_URL = re.compile(r"[a-z][a-z0-9+.-]*:|//", re.I)
# A page that source code names, unless it is the end of a URL or of a longer path.
PAGE_IN_SOURCE = re.compile(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?")
PATH_IN_CODE = re.compile(r"(?<!\S)[\w.-]+/[\w./{},*\[\]-]*(?![^\s:])")

# These folders are generated, so they hold no source, and the docs may name files in them that do
# not exist yet.
GENERATED_AT_TOP = ("build*", "dist")
GENERATED_ANYWHERE = (".git", ".*_cache", "__pycache__")


def is_generated(folder: Path, root: Path) -> bool:
    patterns = GENERATED_ANYWHERE + (GENERATED_AT_TOP if folder.parent == root else ())
    is_virtual_environment = (folder / "pyvenv.cfg").exists()
    return is_virtual_environment or any(fnmatch(folder.name, pattern) for pattern in patterns)


def source_files(root: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if not is_generated(Path(parent, name), root))
        paths = (Path(parent, name) for name in sorted(files))
        yield from filter(Path.is_file, paths)


def markdown_pages(root: Path) -> list[Path]:
    return [file for file in source_files(root) if file.suffix == ".md"]


def blank_out(pattern: re.Pattern[str], text: str) -> str:
    """Remove the pattern's matches but keep their newlines, so that line numbers stay right."""
    return pattern.sub(lambda match: "\n" * match[0].count("\n"), text)


def read_without_fenced_code(page: Path) -> str:
    return blank_out(FENCED_CODE, page.read_text(encoding="utf-8"))


def line_of(match: re.Match[str]) -> int:
    return match.string.count("\n", 0, match.start()) + 1


def slug(heading: str) -> str:
    """Return GitHub's anchor for a heading, before any suffix that makes it unique."""
    text = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", heading)
    return re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")


def anchors_of(page: Path) -> set[str]:
    text = read_without_fenced_code(page)
    anchors = set()
    for heading in HEADING.findall(text):
        anchor, repeats = slug(heading), 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{slug(heading)}-{repeats}"
        anchors.add(anchor)
    return anchors | set(HTML_ANCHOR.findall(text))


def links_of(page: Path) -> list[tuple[int, str]]:
    """Return the line and the target of each link and image that points into the repository."""
    text = blank_out(INLINE_CODE, read_without_fenced_code(page))
    matches = (match for pattern in LINK_TARGETS for match in pattern.finditer(text))
    return sorted((line_of(each), each[1]) for each in matches if not EXTERNAL_URL.match(each[1]))


def resolve(target: str, page: Path, root: Path) -> tuple[Path, str]:
    """Return the file and the anchor that a link on `page` points to."""
    path, _, anchor = map(unquote, target.partition("#"))
    if not path:
        return page, anchor
    base = root if path.startswith("/") else page.parent
    return (base / path.lstrip("/")).resolve(), anchor


def is_broken(target: str, page: Path, root: Path) -> bool:
    file, anchor = resolve(target, page, root)
    if not target or not file.is_relative_to(root) or not file.exists():
        return True
    if not anchor:
        return False
    if file.suffix == ".md":
        return anchor not in anchors_of(file)
    # GitHub gives any other file an anchor for each line, and for each range of lines.
    return not re.fullmatch(r"L\d+(-L\d+)?", anchor)


def find_broken_links(root: Path) -> list[str]:
    return [
        f"{page.relative_to(root)}:{line}: {target}"
        for page in markdown_pages(root)
        for line, target in links_of(page)
        if is_broken(target, page, root)
    ]


def find_unreachable_pages(root: Path) -> list[str]:
    """Return the pages under docs/ that no chain of links from the README leads to."""
    pages = set(markdown_pages(root))
    reached, pending = set(), [root / "README.md"]
    while pending:
        page = pending.pop()
        if page in pages and page not in reached:
            reached.add(page)
            pending += [resolve(target, page, root)[0] for _, target in links_of(page)]
    unreached = (page for page in pages - reached if page.is_relative_to(root / "docs"))
    return sorted(str(page.relative_to(root)) for page in unreached)


def find_broken_references_in_source(root: Path) -> list[str]:
    """Return the pages and anchors that comments and messages name, but that do not exist."""
    return [
        f"{file.relative_to(root)}:{line_of(match)}: {match[0]}"
        for file in source_files(root)
        # This file names missing pages on purpose.
        if file.suffix != ".md" and file != Path(__file__).resolve()
        for match in PAGE_IN_SOURCE.finditer(file.read_text(encoding="utf-8", errors="replace"))
        if is_broken(f"/{match[0]}", file, root)
    ]


def expand_braces(path: str) -> list[str]:
    """Return the paths that a shell would make of one such as `tests/{core,fuzz}`."""
    match = re.search(r"\{([^{}]*)\}", path)
    if not match:
        return [path]
    before, after = path[: match.start()], path[match.end() :]
    return [each for part in match[1].split(",") for each in expand_braces(before + part + after)]


def is_missing(path: str, root: Path) -> bool:
    """Return whether `path` starts in a top-level source folder, but matches nothing there."""
    top = root / path.partition("/")[0]
    if top.name == ".." or top == root or not top.is_dir() or is_generated(top, root):
        return False
    # A word in capitals, as in `kernels/rules/NAME.h`, stands for any name.
    return not any(root.glob(re.sub(r"\b[A-Z]{2,}\b", "*", path)))


def find_missing_paths(root: Path) -> list[str]:
    """Return the paths in backticks, in the README and under docs/, that do not exist."""
    # Other pages are left out, since a changelog may rightly name a file that is gone.
    pages = [root / "README.md", *sorted(root.glob("docs/**/*.md"))]
    return [
        f"{page.relative_to(root)}:{line_of(code)}: {path}"
        for page in pages
        for code in INLINE_CODE.finditer(read_without_fenced_code(page))
        for word in PATH_IN_CODE.findall(code[2])
        for path in expand_braces(word)
        if is_missing(path, root)
    ]


def test_every_link_image_and_anchor_exists():
    assert links_of(ROOT / "README.md")
    assert find_broken_links(ROOT) == []


def test_the_readme_leads_to_every_page():
    assert find_unreachable_pages(ROOT) == []


def test_every_page_and_anchor_that_the_source_names_exists():
    assert find_broken_references_in_source(ROOT) == []


def test_every_path_that_the_docs_name_exists():
    assert find_missing_paths(ROOT) == []


# The remaining tests plant faults in a small tree, to show that the checks above would catch them.

GUIDE = """# Guide
## `torch.optim`'s rules, and [more](guide.md)
## Limits
## Limits
<a id="by-hand"></a>

```sh
# Comment
```
"""


@pytest.fixture
def tree(tmp_path: Path) -> Path:
    root = tmp_path.resolve() / "tree"
    files = {
        "README.md": "# Top\n[The guide](docs/guide.md)\n",
        "docs/guide.md": GUIDE,
        "docs/chart.svg": "",
        "server/main.c": "/* See docs/guide.md#limits. */\n",
        "build/notes.md": "[Generated files are not checked](docs/gone.md)\n",
        "../outside.md": "",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def append(file: Path, text: str) -> None:
    file.write_text(f"{file.read_text()}{text}\n")


@pytest.mark.parametrize(
    "text",
    [
        "[a](#top) [b](/docs/guide.md) [c](docs) [d](server/main.c#L1) ![e](docs/chart.svg)",
        "[a](docs/guide.md#torchoptims-rules-and-more)",
        '[a](docs/guide.md#limits-1 "Title") [b](docs/guide.md#by-hand)',
        "[a](https://example.invalid/gone.md#gone)",
        "`[a](gone.md)` and ``[`b`](gone.md)``",
        "```\n[a](gone.md) `server/gone.c`\n```",
        "`server/main.c` `server/` `server/NAME.c` `server/*.[ch]` `docs/{guide.md,chart.svg}`",
        "`build/bin/stepwell` `State/GetStatus` `/dev/shm` `s3://server/prefix`",
    ],
)
def test_a_sound_tree_passes(tree, text):
    append(tree / "README.md", text)
    assert find_broken_links(tree) == []
    assert find_unreachable_pages(tree) == []
    assert find_broken_references_in_source(tree) == []
    assert find_missing_paths(tree) == []


@pytest.mark.parametrize(
    ("form", "target"),
    [
        ("[a]({})", "docs/gone.md"),
        ("[a]({})", "docs/guide.md#gone"),
        ("[a]({})", "docs/guide.md#limits-2"),
        ("[a]({})", "docs/guide.md#comment"),
        ("[a]({})", "#limits"),
        ("[a]({})", "server/main.c#gone"),
        ("[a]({})", "../outside.md"),
        ("[a]({})", ""),
        ("[`code`]({})", "gone.md"),
        ("![a]({})", "docs/gone.svg"),
        ("[label]: {}", "gone.md"),
        ('<img src="{}">', "gone.svg"),
    ],
)
def test_a_planted_bad_link_is_caught(tree, form, target):
    append(tree / "README.md", form.format(target))
    assert find_broken_links(tree) == [f"README.md:3: {target}"]


def test_a_page_is_unreachable_until_a_reachable_page_links_to_it(tree):
    (tree / "docs/orphan.md").write_text("[Itself](orphan.md)\n")
    assert find_unreachable_pages(tree) == ["docs/orphan.md"]
    append(tree / "docs/guide.md", "[More](orphan.md)")
    assert find_unreachable_pages(tree) == []


@pytest.mark.parametrize("target", ["docs/gone.md", "docs/guide.md#gone"])
def test_a_planted_bad_reference_in_source_is_caught(tree, target):
    append(tree / "server/main.c", f'puts("see {target}.");')
    assert find_broken_references_in_source(tree) == [f"server/main.c:2: {target}"]


@pytest.mark.parametrize(
    "code", ["server/gone.c", "server/{main,gone}.c", "cc server/gone.c -o main", "server/gone.c:9"]
)
def test_a_planted_missing_path_is_caught(tree, code):
    append(tree / "README.md", f"See `{code}`.")
    assert find_missing_paths(tree) == ["README.md:3: server/gone.c"]
