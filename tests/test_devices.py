"""A process fixes its number of devices when JAX starts, so tests/devices runs in a second process."""

import pathlib
import subprocess
import sys


def test_on_four_devices(pytestconfig):
    folder = pathlib.Path(__file__).with_name("devices")
    markers = pytestconfig.getoption("markexpr")
    command = sys.executable, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", "-m", markers, folder
    assert subprocess.run(command, check=False).returncode == 0, "run `pytest tests/devices` to repeat these"
