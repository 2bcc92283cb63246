"""Kills, pauses and loads real Slotwise processes on loopback, and exits with 1 if a guarantee breaks."""

import argparse
import secrets
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.soak import fencing, flat, kills
from tests.soak.isolation import run_side_by_side

PARTS = {"kills": kills.run, "fencing": fencing.run, "flat": flat.run}
LISTED_VIOLATIONS = 20


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.soak",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", default=list(PARTS), help="the parts to run, side by side")
    add("--seed", type=int, default=secrets.randbelow(10**6), help="of the victims, moments and calls")
    add("--kills", type=int, default=200, help="SIGKILLs in `kills`")
    add("--pauses", type=int, default=40, help="holders that `fencing` pauses, with and without its guard")
    add("--seconds", type=float, default=600, help="of traffic in `flat`")
    add("--growth-mib", type=float, default=3, help="by which `flat` lets memory grow")
    add("--growth-count", type=int, default=3, help="by which it lets descriptors, threads or children grow")
    add("--timeout", type=float, default=1800, help="seconds after which a part is ended, and fails")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    for size in ("kills", "pauses", "seconds", "timeout"):
        if getattr(arguments, size) <= 0:
            parser.error(f"--{size} must be above zero")
    if "flat" in arguments.parts and arguments.seconds >= arguments.timeout:
        parser.error("--timeout must be above --seconds")
    return arguments


def show(name, report):
    print(f"\n{name}: {'FAILED' if report.violations else 'passed'}")
    for label, value in report.figures.items():
        print(f"  {label:<52}{value}")
    for violation in report.violations[:LISTED_VIOLATIONS]:
        print(f"  ! {violation}")
    if len(report.violations) > LISTED_VIOLATIONS:
        print(f"  ! and {len(report.violations) - LISTED_VIOLATIONS} more")


def main():
    arguments = parse_arguments()
    print(f"Running {', '.join(arguments.parts)} with --seed {arguments.seed}", flush=True)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    folder, failed = Path(tempfile.mkdtemp(prefix="soak-")), False
    try:
        reports = run_side_by_side({name: PARTS[name] for name in arguments.parts}, folder, arguments)
        for name, report in reports.items():
            show(name, report)
        failed = any(report.violations for report in reports.values())
    finally:
        if not failed:
            shutil.rmtree(folder)
    if failed:
        sys.exit(f"\nThe histories, logs and data directories are kept in {folder}")


if __name__ == "__main__":
    main()
