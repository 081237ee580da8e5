"""Fuzz parsers for some minutes of CPU time each, under a cap on memory and on each trial's time.

Every trial must give a report or a LorafoldError. Each other outcome is printed once, with the seed
that repeats it. Linux only.
"""

import argparse
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import lorafold
from tests.fuzzing.targets import TARGETS

MEMORY_BYTES = 2 * 10**9
TRIAL_SECONDS = 10


class OutOfTime(BaseException):
    pass


def _stop(*_):
    raise OutOfTime


def outcome(trial, seed):
    signal.setitimer(signal.ITIMER_PROF, TRIAL_SECONDS)
    try:
        trial(random.Random(seed)).as_dict()
    except lorafold.LorafoldError as error:
        if not isinstance(error.__cause__, MemoryError) or "not a config" in str(error):
            return "refused"  # Python's parser gives a MemoryError for deep nesting
        return f"out of memory: {str(error)[:200]}"
    except (Exception, OutOfTime) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if "lorafold" in f.filename]
        place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "the fuzzer"
        return f"{type(error).__name__} at {place}: {ascii(str(error))[:200]}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "done"


def fuzz(name, minutes, seed):
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        trial, end = TARGETS[name](Path(folder)), time.process_time() + 60 * minutes
        while not counts or time.process_time() < end:
            found = outcome(trial, seed)
            kind = found.partition(": ")[0]
            if kind not in (*counts, "done", "refused"):
                print(f"{name} --seed {seed}: {found}", flush=True)
            counts[kind] += 1
            seed += 1
        os.chdir(Path.home())
    done, refused = counts.pop("done", 0), counts.pop("refused", 0)
    print(f"{name}: {done:,} done, {refused:,} refused, {counts.total():,} faults", flush=True)
    return not counts


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzzing", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(TARGETS)} (default: all)")
    parser.add_argument("--minutes", type=float, default=10, help="0 runs one trial (default 10)")
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, _stop)
    passed = [fuzz(name, options.minutes, options.seed) for name in options.targets or TARGETS]
    sys.exit(not all(passed))


main()
