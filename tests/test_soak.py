import pytest

from tests.jobs import ROOT, describe, run_job

pytestmark = pytest.mark.job


@pytest.mark.parametrize("steps", [600, pytest.param(10_000, marks=pytest.mark.long)])
def test_good_steps_are_right_and_memory_is_flat(steps):
    result = run_job(ROOT / "scripts/soak.py", 4, "--steps", steps, timeout=1500)
    assert result.returncode == 0, describe(result)
    assert f"{steps - steps // 37} good steps were right" in result.stdout
