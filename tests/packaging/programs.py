"""The outside programs that build and judge packages, and the source that they are given."""

import subprocess

from tests.support.programs import ROOT, missing, require

DEPLOY = ROOT / "deploy"
# Only the wheel is compiled as users get it. The other builds prove their route, in a third of the time.
QUICK_CFLAGS = "-O0"


def run(*command, **options):
    """Returns the standard output of a command that has to succeed."""
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def clone(folder):
    """The last commit, without the working tree's build products to hide what it lacks."""
    if not (ROOT / ".git").exists():
        missing("needs a git checkout")
    run("git", "clone", "--quiet", ROOT, folder)
    return folder


def kustomize(name):
    return run(require("kubectl"), "kustomize", DEPLOY / "kubernetes" / name)
