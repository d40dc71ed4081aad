"""The report of `make gpu-check`, made from tests that need no GPU."""

import pytest

from benchmarks import gpu_check


@pytest.mark.slow
def test_the_report_counts_outcomes_and_quotes_failures(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import pytest\n"
        "def test_good(): pass\n"
        "def test_bad(): raise RuntimeError('``` CUDA error')\n"
        "def test_left_out(): pytest.skip('needs two GPUs')\n"
    )
    code, lines = gpu_check.run_tests(tmp_path / "test_some.py", f"--rootdir={tmp_path}")
    assert code == 1 and "| test_some | 1 | 1 | 1 |" in lines and "- 1 skipped: needs two GPUs" in lines
    assert lines.count("````") == 2 and "CUDA error" in lines[lines.index("````") + 1]
    assert "torch 2." in gpu_check.machine()[-1]
