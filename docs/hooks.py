"""MkDocs hooks. The pages are written for GitHub, and these give the site the same meaning.

- A `math` block becomes MathML, which a browser draws with no script or web font.
- A link that leaves docs/ leads to a listing of that file, at the definition that its text names.
- In api.md, an item that is only a link to a name becomes that name's docstring.
"""

import ast
import logging
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
EQUATION = re.compile(r"^```math\n(.*?)^```", re.MULTILINE | re.DOTALL)
SOURCE_LINK = re.compile(r"\[([^\[\]]+)\]\(\.\./([^)#]+)\)")
API_ITEM = re.compile(r"^- \[`(jaxem\.[\w.]+)`\]\(.*\)$", re.MULTILINE)
WITH_INHERITED = ("jaxem.Density", "jaxem.sklearn.")  # Their bases have no entries of their own.
# The converter takes these for variables, and leaves no space around them.
OPERATORS = {
    "<mi>log</mi>": '<mo lspace="0.1em" rspace="0.17em">log</mo>',
    "<mi>&#x0007E;</mi>": "<mo>∼</mo>",
}

log = logging.getLogger("mkdocs.hooks")


def on_files(files, config):
    pages = (page.content_string for page in files.documentation_pages())
    paths = {path for text in pages for _, path in SOURCE_LINK.findall(API_ITEM.sub("", text))}
    for path in sorted(paths):
        text, language = (ROOT / path).read_text(encoding="utf-8"), Path(path).suffix[1:]
        listing = (
            "---\nsearch: {exclude: true}\nhide: [toc]\n---\n\n"
            f'# {path}\n\n````{language or "text"} linenums="1"\n{text}````\n'
        )
        name, inclusion = f"source/{path}.md", InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, name, content=listing, inclusion=inclusion))
    return files


def on_page_markdown(markdown, page, config, files):
    if page.file.generated_by:
        return markdown
    markdown = SOURCE_LINK.sub(_source_link, API_ITEM.sub(_docstring, markdown))
    return EQUATION.sub(_equation, markdown)


def _equation(match):
    mathml = convert(match[1], display="block")
    for identifier, operator in OPERATORS.items():
        mathml = mathml.replace(identifier, operator)
    if "\\" in mathml:
        log.warning("this equation has a command that MathML cannot show: %s", match[1])
    return f'<div class="equation">{mathml}</div>'


def _docstring(match):
    inherited = match[1].startswith(WITH_INHERITED)
    return f"\n::: {match[1]}\n    options: {{inherited_members: {inherited}}}\n"


def _source_link(match):
    text, path = match.groups()
    is_name = path.endswith(".py") and re.fullmatch(r"`[\w.]+(?<!\.py)`", text)
    anchor = f"#__codelineno-0-{_line_of(text.strip('`'), path)}" if is_name else ""
    return f'<a href="source/{path}.html{anchor}">{text}</a>'


def _line_of(name, path):
    """Where a dotted name is defined. If it is not, a strict build fails, so no link goes stale."""
    node = ast.parse((ROOT / path).read_text(encoding="utf-8"))
    for part in name.split(".")[-1 if name.startswith("jaxem.") else 0 :]:
        node = next((child for child in node.body if getattr(child, "name", "") == part), None)
        if node is None:
            log.warning("a link names %s, which %s does not define", name, path)
            return 1
    return node.lineno
