"""Runs a task of this checkout in a virtual environment of its own. Needs only Python 3.11 and pip.

    python run.py example   [arguments of examples/char_lm.py]
    python run.py chorales  [arguments of examples/chorales.py]
    python run.py tagger    [arguments of examples/tagger.py]
    python run.py ppo       [arguments of examples/ppo.py]
    python run.py test      [arguments of pytest]
    python run.py benchmark [arguments of the benchmark]
    python run.py lint
    python run.py install   (only sets up the environment of the tests)

`--extras A,B` installs those extras of pyproject.toml in place of the task's usual ones.
"""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent

EXAMPLES = {"example": "char_lm.py", "chorales": "chorales.py", "tagger": "tagger.py", "ppo": "ppo.py"}

TASKS = {  # The extras, then the arguments of each Python command.
    **{task: ("examples", [[str(ROOT / "examples" / script)]]) for task, script in EXAMPLES.items()},
    "test": ("test,nnx", [["-m", "pytest", "--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal"]]),
    "install": ("test,nnx", []),
    "benchmark": ("peers,nnx", [["-m", "benchmarks"]]),
    "lint": (
        "lint,test,peers",
        [["-m", "ruff", "check"], ["-m", "ruff", "format", "--check"], ["-m", "mypy"]],
    ),
}


def prepare(extras: str) -> Path:
    """The interpreter of an environment with these extras. It is rebuilt when pyproject.toml changes."""
    home = ROOT / ".venvs" / f"{sys.implementation.cache_tag}-{'-'.join(sorted(extras.split(',')))}"
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp, wanted = home / "installed", os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes()
    if not stamp.exists() or stamp.read_bytes() != wanted:
        print(f"Installing rnnkit[{extras}] into {home}", file=sys.stderr, flush=True)
        venv.create(home, clear=True, symlinks=os.name != "nt", with_pip=True)
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", "--editable", f".[{extras}]"], cwd=ROOT, check=True
        )
        stamp.write_bytes(wanted)
    return python


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"rnnkit needs Python 3.11 or later, but this is {sys.version.split()[0]}")
    parser = argparse.ArgumentParser(usage=__doc__, add_help=False, allow_abbrev=False)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--extras")
    options, arguments = parser.parse_known_args()
    extras, commands = TASKS[options.task]
    directory = None if options.task in EXAMPLES else ROOT  # Examples take paths from the caller.
    try:
        python = prepare(options.extras or extras)
        for command in commands:
            subprocess.run([python, *command, *arguments], cwd=directory, check=True)
    except subprocess.CalledProcessError as error:
        return error.returncode  # The command has said why.
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
