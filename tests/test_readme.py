import importlib.util
import re

import pytest

from tests.backends import missing
from tests.jobs import ROOT, describe, run_job

CHECK = """
matrices = np.stack([np.random.default_rng(e).random((64, 64), "f4") for e in range(8)])
wanted = np.einsum("tk,th,tkhj->tj", topk_weights, x, matrices[topk_idx])
np.testing.assert_allclose(out, wanted, rtol=1e-4)
print("right")
"""


@pytest.mark.job
def test_the_example_gives_the_dense_result():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    result = run_job(example + CHECK, 4)
    assert (result.returncode, result.stdout.count("right")) == (0, 4), describe(result)


def test_links_in_the_manual_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings
                ]


@pytest.mark.job
@pytest.mark.long
def test_the_training_examples_run(tmp_path):
    if importlib.util.find_spec("torch") is None:
        missing("torch is not installed")
    page = (ROOT / "docs" / "training.md").read_text().replace("saved/", f"{tmp_path}/")
    training, *_, saving = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    result = run_job(training + saving, 2)
    assert result.returncode == 0, describe(result)
    assert (tmp_path / "step-10" / ".metadata").exists()


@pytest.mark.job
def test_the_balancing_example_levels_the_load():
    page = (ROOT / "docs" / "balancing.md").read_text()
    result = run_job(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], 2)
    assert (result.returncode, result.stdout.count("then 1024")) == (0, 2), describe(result)


@pytest.mark.job
def test_the_decoding_example_runs():
    page = (ROOT / "docs" / "decoding.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    check = """
ids, weights = moempi.topk_gate(logits, k=2)
np.testing.assert_allclose(out, x * (ids * weights).sum(1, keepdims=True), rtol=1e-5)
print("right")
"""
    result = run_job(example + check, 2)
    assert (result.returncode, result.stdout.count("right")) == (0, 2), describe(result)
