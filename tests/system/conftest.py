"""These tests need the programs that .ci/install lists. A missing one is a failure, not a skip."""

import shutil

import pytest


@pytest.fixture(scope="session")
def program():
    def find(name):
        return shutil.which(name) or pytest.fail(f"{name} is not on the PATH: see CONTRIBUTING.md")

    return find
