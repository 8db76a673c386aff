"""The entry point of every pytest target: passes Bazel's test settings on to pytest."""

import os
import sys

import pytest

if __name__ == "__main__":
    options = [
        "-pno:cacheprovider",
        f"--basetemp={os.environ['TEST_TMPDIR']}/pytest",
        f"--junitxml={os.environ['XML_OUTPUT_FILE']}",
        *("-k", os.environ.get("TESTBRIDGE_TEST_ONLY", "")),  # --test_filter
    ]
    sys.exit(pytest.main([*options, *sys.argv[1:]]))
