"""Helpers that the tests of `patch` share."""

import copy
import importlib.util

import pytest

import fastmc


def needs(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed: see tests/requirements-no-deps.txt")


def patched_copy(stock):
    """A patched copy of `stock`. It asserts that something was swapped and that nothing was left alone."""
    model = copy.deepcopy(stock)
    report = fastmc.patch(model)
    assert report.swapped, report
    assert not report.left, report
    return model


def reason_for_leaving(module):
    before = type(module)
    report = fastmc.patch(module)
    assert type(module) is before
    assert "" not in report.swapped
    assert report.left[""] in str(report)
    return report.left[""]
