"""Every example and every Python snippet of the manual runs as written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import pytest

ROOT = Path(__file__).resolve().parents[1]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def run(script, folder, **environment):
    finished = subprocess.run(
        [sys.executable, "-W", "error::UserWarning:lsqfront", script],
        cwd=folder,
        env=os.environ | {"MPLBACKEND": "Agg"} | environment,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.exists() and SNIPPET.search(p.read_text())], ids=lambda p: p.name
)
def test_snippets(page, tmp_path, server_address):
    code = "\n".join(SNIPPET.findall(page.read_text()))
    (tmp_path / "page.py").write_text(code.replace("127.0.0.1:50051", server_address))
    run("page.py", tmp_path, LSQFRONT_SERVER=server_address)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda p: p.name)
def test_examples_draw_their_picture(script, tmp_path):
    run(script, tmp_path)
    assert matplotlib.image.imread(tmp_path / f"{script.stem}.png").std() > 0.02


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
