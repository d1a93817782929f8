import re

import pytest

import gpuactors as ga
from gpuactors import metrics, ops, testing
from gpuactors.services.gpu._context._refusals import ErrorCode
from support import ROOT, assert_page_runs

PAGES = [
    ROOT / name for name in ("README.md", "ARCHITECTURE.md", "CONTRIBUTING.md", "CHANGELOG.md")
]
PAGES += sorted((ROOT / "docs").rglob("*.md"))


def name_of(page):
    return str(page.relative_to(ROOT))


def anchors_of(page):
    headings = re.findall("^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def code_of(page):
    return "\n\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def marked(page):
    return pytest.param(page, marks=[pytest.mark.frameworks] * ("import torch" in code_of(page)))


@pytest.mark.parametrize("page", list(map(marked, filter(code_of, PAGES))), ids=name_of)
def test_a_pages_code_runs(page, tmp_path):
    for library in "torch", "optuna":
        if f"import {library}" in code_of(page):
            pytest.importorskip(library)
    assert_page_runs(code_of(page), tmp_path)


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {path}#{anchor}"
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if page.name not in readme] == []


def test_every_error_code_is_explained():
    listed = re.findall(
        r"^\| (E\d{4}) ", (ROOT / "docs" / "reference" / "errors.md").read_text(), re.M
    )
    assert listed == [code.value for code in ErrorCode]


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "reference" / "api.md").read_text()
    names = [*ga.__all__, *ops.__all__, *testing.__all__, *metrics.__all__]
    assert [name for name in names if not re.search(rf"`(\w+\.)?{name}\b", reference)] == []
