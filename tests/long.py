"""Larger matrices and longer runs, which `make test` leaves out."""

import os

import pytest

IS_LONG = bool(os.environ.get("OFFLOADCTL_LONG_TESTS"))
long = pytest.mark.skipif(not IS_LONG, reason="set OFFLOADCTL_LONG_TESTS=1")
