"""The manual: its code runs, its links lead somewhere, and it leaves no page or name out."""

import importlib
import re
import shutil
import sys
from pathlib import Path
from types import ModuleType

import jax
import matplotlib
import pytest

import jaxem

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QUICK = ("README.md", "index.md")


def read(page):
    return page.read_text(encoding="utf-8")


@pytest.fixture
def scratch_folder(tmp_path, monkeypatch):
    """A working folder with the clone's examples, so that a block may write files."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    x64 = jax.config.jax_enable_x64
    yield
    jax.config.update("jax_enable_x64", x64)
    importlib.import_module("matplotlib.pyplot").close("all")
    jax.clear_caches()  # All the pages together compile more than a process may map.


@pytest.mark.usefixtures("scratch_folder")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page.name in QUICK else pytest.mark.slow)
        for page in PAGES
        if BLOCK.search(read(page))
    ],
)
def test_the_code_runs_from_top_to_bottom(page, monkeypatch):
    text, script = read(page), ModuleType(f"manual_{page.stem}")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    for block in BLOCK.finditer(text):
        # Blank lines make a traceback give the line in the page.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, page, "exec"), vars(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_no_python_block_is_passed_over(page):
    prose = BLOCK.sub("", read(page))
    assert not re.search(r"^\s*(```|~~~)\s*py", prose, re.MULTILINE | re.IGNORECASE)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(path).lower(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in slugs, f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"\]\(docs/(\w+\.md)\)", read(PAGES[0])))
    assert linked == {page.name for page in PAGES[1:]}


def test_the_api_reference_lists_every_public_name_with_its_file():
    def public(module):
        for name in module.__all__:
            if isinstance(value := getattr(module, name), ModuleType):
                yield from public(value)
            else:
                yield f"{module.__name__}.{name}", value

    names = {k: v for module in (jaxem, jaxem.plot, jaxem.sklearn) for k, v in public(module)}
    items = re.findall(r"^- \[`(.+)`\]\(\.\./(.+)\.py\)", read(ROOT / "docs/api.md"), re.MULTILINE)
    assert sorted(name for name, _ in items) == sorted(names)
    for name, path in items:
        if callable(value := names[name]):
            assert value.__doc__, name
            assert value.__module__ == path.replace("/", "."), name
