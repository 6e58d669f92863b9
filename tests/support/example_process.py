"""Runs an example as a process of a test: `python example_process.py SCRIPT [ARGUMENTS]`.

With KILL_AT set, it sends itself SIGKILL at the first file operation that matches that pattern. Unlike a
signal from outside, this lands at the same point of a save on every machine.
"""

import functools
import os
import re
import runpy
import signal
import sys

from jaxlib import _jax


def kill_on_match(event, arguments):
    if event.startswith("os.") and re.match(os.environ["KILL_AT"], f"{event} {arguments}"):
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    if "KILL_AT" in os.environ:
        sys.addaudithook(kill_on_match)
    # JAX has no option for this: its CPU collectives would listen wherever the host's name resolves to.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    del sys.argv[0]
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")
