"""`make simulate ARGS="--steps 1000000 --seed 7"`"""

import argparse
import gc
import random
import sys
import time

from tests.simulation.events import new_counts
from tests.simulation.world import WORLD_STEPS, Failure, simulate

REPORT_EVERY_STEPS = 100_000


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return number


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--steps", type=positive, default=100_000, help="in all (default: %(default)s)")
    parser.add_argument(
        "--seed",
        type=int,
        default=random.randrange(10**9),
        help=f"of the first world; every {WORLD_STEPS} steps, a new one takes the next (default: random)",
    )
    parser.add_argument("--processes", type=positive, default=4, help="simulated in each world (default: 4)")
    options = parser.parse_args()

    print(f"Simulating {options.steps:,} steps from seed {options.seed}.", flush=True)
    gc.set_threshold(20_000)  # The reads make many short-lived objects.
    events, reported = new_counts(), 0
    try:
        for done in simulate(options.seed, options.steps, options.processes, events):
            if done >= min(reported + REPORT_EVERY_STEPS, options.steps):
                print(f"{done:,} steps in {time.process_time():,.0f} CPU seconds", flush=True)
                reported = done
    except Failure as failure:
        sys.exit(str(failure))
    for event, count in events.items():
        print(f"{count:12,}  {event}")
    print("Every invariant held.")


if __name__ == "__main__":
    main()
