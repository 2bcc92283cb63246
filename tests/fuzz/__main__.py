"""`make fuzz ARGS="--seconds 60 lane records"` runs libFuzzer on each target in turn.

Inputs that reached new code stay in build/fuzz/TARGET/ for the next run. One that fails is saved beside it.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import atheris

from tests.fuzz import catalogue

FOLDER = Path("build/fuzz")
# An input is small, so whatever takes seconds or many megabytes has trusted a number in it.
BOUNDS = ["-max_len=4096", "-timeout=10", "-malloc_limit_mb=64", "-rss_limit_mb=2048"]
QUIET = ["-verbosity=0", "-print_funcs=0", "-detect_leaks=0", "-print_final_stats=1"]
EDGES = [b"%d" % number for bits in (0, 31, 53, 63, 64) for number in (2**bits - 1, 2**bits, -(2**bits))]


def write_dictionary(path, examples):
    words = {word for each in examples for word in re.findall(rb'"?[\w%.-]{2,40}"?:?|\r\n', each)}
    path.write_text(
        "".join('"\\x{}"\n'.format(word.hex(" ").replace(" ", "\\x")) for word in [*words, *EDGES])
    )


def campaign(name, seconds):
    with atheris.instrument_imports(include=["slotwise"]):
        target = catalogue.load(name)
    corpus, dictionary = FOLDER / name, FOLDER / f"{name}.dict"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, example in enumerate(target.EXAMPLES):
        (corpus / f"example-{number}").write_bytes(example)
    write_dictionary(dictionary, target.EXAMPLES)
    flags = [f"-max_total_time={seconds}", f"-dict={dictionary}", f"-artifact_prefix={corpus}-"]
    atheris.Setup([name, str(corpus), *flags, *BOUNDS, *QUIET], target.check)
    atheris.Fuzz()


def passes(name, seconds):
    """libFuzzer ends the process that it runs in."""
    print(f"Fuzzing {name} for {seconds} s", flush=True)
    before_s = os.times().children_user
    done = subprocess.run([sys.executable, "-m", __package__, "--seconds", str(seconds), name])
    print(f"{name} had {os.times().children_user - before_s:.0f} s of CPU", flush=True)
    return done.returncode == 0


def main():
    parser = argparse.ArgumentParser(prog="make fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"some of {', '.join(catalogue.NAMES)}; all by default")
    parser.add_argument("--seconds", type=int, default=30, help="for each target; 30 by default")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(catalogue.NAMES):
        parser.error(f"there is no target {min(unknown)}; there are {', '.join(catalogue.NAMES)}")
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    if len(options.targets) == 1:
        campaign(options.targets[0], options.seconds)
    elif failed := [name for name in options.targets or catalogue.NAMES if not passes(name, options.seconds)]:
        sys.exit(f"Failed: {', '.join(failed)}. The inputs are in {FOLDER}")


main()
