"""A pytest plugin, `-p tests.cuda.offline`, that skips the tests of packages which `make gpu-wheels` leaves out."""

import re

import pytest

LEFT_OUT = "cloudpickle graphviz huggingface_hub joblib matplotlib mpi4py pandas scipy sklearn tensorboardX tokenizers"
MISSING = re.compile(rf"No module named '({'|'.join(LEFT_OUT.split())})['.]")


def _skippedIfLacking(report):
    if report.failed and (found := MISSING.search(str(report.longrepr))):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"Skipped: needs {found[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skippedIfLacking((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skippedIfLacking((yield))
