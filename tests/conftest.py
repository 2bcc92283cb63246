import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that CI alone runs by default")


def pytest_collection_modifyitems(config, items):
    if not (config.getoption("--slow") or os.environ.get("CI")):
        for item in items:
            if "slow" in item.keywords:
                item.add_marker(pytest.mark.skip(reason='slow: run it with `make test ARGS="--slow"`'))
