"""Summaries say the same in a terminal and in a notebook, and users' text stays text in both."""

import dataclasses
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from fixtures.write import FOLDER

import jaxem
from jaxem.analysis.table import Table
from jaxem.core.names import named

MARKUP = '</td><script>alert("x")</script>&amp;\x1b[2J\n'
SHOWN = '</td><script>alert("x")</script>&amp;\\x1b[2J\\n'
TAGS = {"div", "p", "pre", "strong", "table", "thead", "tbody", "tr", "th", "td"}


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(result._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


def loaded(name):
    return jaxem.load(FOLDER / "v1" / f"{name}.jaxem")


def cell(result, row, column):
    """The number that a printed table shows."""
    lines = [re.split(r"\s{2,}", line) for line in str(result).splitlines()]
    start = next(i for i, line in enumerate(lines) if column in line)
    return float(next(x for x in lines[start:] if x[0] == row)[lines[start].index(column)])


@pytest.mark.parametrize("path", sorted(FOLDER.glob("v1/*.jaxem")), ids=lambda path: path.stem)
def test_both_forms_hold_the_same_words(path):
    fit = jaxem.load(path)
    assert set(" ".join(Page(fit).texts).split()) - {"⚠"} == set(str(fit).split())
    assert all(len(line) <= 110 for line in str(fit).splitlines() if "  " in line)


def test_entries_stand_under_their_own_columns_and_labels():
    counts, experts, pca = loaded("counts"), loaded("experts"), loaded("pca")
    for found, expected in [
        (
            cell(counts, "1", "categorical.probs[city=Oslo]"),
            counts.params["categorical.probs"][1, 0, 1],
        ),
        (cell(counts, "0", "multinomial.probs[losses]"), counts.params["multinomial.probs"][0, 1]),
        (cell(experts, "1", "gate[a]"), experts.params["gate"][1, 1]),
        (cell(pca, "c", "components[1]"), pca.params["components"][1, 2]),
    ]:
        assert found == pytest.approx(expected, rel=1e-3)


def test_the_stop_the_criteria_and_anything_suspect_are_shown():
    fit = dataclasses.replace(
        loaded("gmm"), status=jaxem.Status.MAX_ITER, flaws=("component 1 is empty",), notes=("odd",)
    )
    words = ["NOT converged", f"BIC {fit.bic:.7g}", f"ICL {fit.icl:.7g}", "1 is empty", "Note: odd"]
    assert all(word in str(fit) and word in fit._repr_html_() for word in words)
    assert fit._repr_html_().count("<strong>") == 2
    assert "not monotone" in str(dataclasses.replace(fit, monotone=False)).splitlines()[0]


def test_users_text_stays_text():
    class Odd(jaxem.GMM):
        def __repr__(self):
            return MARKUP

    gmm, counts = loaded("gmm"), loaded("counts")
    odd = dataclasses.replace(gmm, names=(MARKUP, "b", "c", "d"))
    table = Table(model=[MARKUP, "other"], bic=[1.0, np.nan])
    for result in (
        odd,
        odd.marginal([0, 1]),
        dataclasses.replace(gmm, model=Odd(2)),
        dataclasses.replace(gmm, flaws=(MARKUP,), notes=(MARKUP,)),
        dataclasses.replace(counts, names=named(counts.names, {"city": ("a", MARKUP, "c")})),
        dataclasses.replace(loaded("pca"), names=odd.names),
        jaxem.Selection(gmm, (gmm, None), table, "bic"),
        table,
    ):
        page = Page(result)
        assert page.tags <= TAGS and any(SHOWN in text for text in page.texts)
        assert SHOWN in str(result) and "\x1b" not in str(result)


def test_a_selection_marks_its_best_and_lists_only_the_leaders():
    gmm = loaded("gmm")
    table = Table(
        model=[f"m{i}" for i in range(30)], bic=list(range(30, 0, -1)), degenerate=[False] * 30
    )
    selection = jaxem.Selection(gmm, (*[None] * 29, gmm), table, "bic")
    assert re.search(r'bold"><th[^>]*>m29<', selection._repr_html_())
    assert "20 more" in str(selection) and "m19" not in str(selection)
