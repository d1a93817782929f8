import os
import re
import subprocess
import sys

import pytest

import gpuactors as ga
from gpuactors import metrics, ops, testing
from gpuactors.services.gpu._context._refusals import ErrorCode
from support import PATIENCE, ROOT

PAGES = [ROOT / name for name in ("README.md", "ARCHITECTURE.md", "CONTRIBUTING.md")]
PAGES += sorted((ROOT / "docs").glob("*.md"))


def code_of(page):
    return "\n\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(code_of(page))
    has_tests = re.search("^def test_", code_of(page), re.M)
    pytest_options = ["-m", "pytest", "-q", "-p", "no:cacheprovider"] if has_tests else []
    done = subprocess.run(
        [sys.executable, *pytest_options, script],
        cwd=tmp_path,
        env={**os.environ, "GPUACTORS_DEVICE": "host:0"},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if page.name not in readme] == []


def test_every_error_code_is_explained():
    listed = re.findall(r"^\| (E\d{4}) ", (ROOT / "docs" / "errors.md").read_text(), re.M)
    assert listed == [code.value for code in ErrorCode]


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text()
    names = [*ga.__all__, *ops.__all__, *testing.__all__, *metrics.__all__]
    assert [name for name in names if not re.search(rf"`(\w+\.)?{name}\b", reference)] == []
