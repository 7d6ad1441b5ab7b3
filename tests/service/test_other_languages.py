"""Clients that share no code with lsqfront run a sweep."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def needs(*programs):
    absent = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(absent), reason=f"not installed: {', '.join(absent)}")


def output(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


@needs("grpcurl")
@pytest.mark.parametrize(
    "contract",
    [(), ("-import-path", ROOT / "proto", "-proto", "lsqfront/v1/service.proto")],
    ids=["reflection", "proto"],
)
def test_grpcurl_runs_the_sweep_in_the_manual(server_address, contract):
    manual = (ROOT / "docs" / "protocol.md").read_text()
    request, method = re.search(r"grpcurl -plaintext -d '(.*?)' \S+ (\S+)", manual, re.S).groups()
    printed = output("grpcurl", "-plaintext", *contract, "-d", request, server_address, method)
    events = json.loads("[" + printed.replace("\n}\n{", "},{") + "]")
    points = [event["solution"] for event in events if "solution" in event]
    weights = [point["weights"][1]["value"] for point in points]
    assert sorted(weights) == [1, 3]
    for weight, point in zip(weights, points, strict=True):
        assert point["status"] == "STATUS_SOLVED"
        assert point["x"]["values"] == pytest.approx([2 / (1 + weight), 4 / (1 + weight)], rel=1e-8)


@needs("node", "npm")
def test_a_node_client_made_from_the_contract_runs_a_sweep(server_address, tmp_path):
    for name in ("package.json", "sweep.js"):
        shutil.copy(ROOT / "examples" / "node" / name, tmp_path)
    output("npm", "install", "--ignore-scripts", "--no-audit", "--prefer-offline", cwd=tmp_path)
    printed = output("node", "sweep.js", server_address, ROOT / "proto", cwd=tmp_path)
    points = [json.loads(line) for line in printed.splitlines()]
    assert sorted(point["weights"]["smooth"] for point in points) == [0.1, 1, 10]
    for point in points:
        # x keeps the sum of (0, 8, 0), and its middle stands 8 / (1 + 3λ) above its ends.
        rise = 8 / (1 + 3 * point["weights"]["smooth"])
        end = (8 - rise) / 3
        assert point["status"] == "STATUS_SOLVED"
        assert point["x"] == pytest.approx([end, end + rise, end], rel=1e-8)
        assert point["costs"]["smooth"] == pytest.approx(2 * rise**2)
