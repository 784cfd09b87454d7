"""A pytest plugin for `make gpu-check`. It skips, by name, only what a bare node cannot run."""

import pytest
from huggingface_hub import try_to_load_from_cache

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and "No module named 'hypothesis'" in str(report.longrepr):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, "needs hypothesis")
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and not try_to_load_from_cache(SMOLLM2, "model.safetensors"):
        pytest.skip(f"needs {SMOLLM2} in the Hugging Face cache")
