"""Runs the rdma-core suite in ./tests, prints the name of each test that passes, and fails if any fails.

If ONLY names tests, it runs just those, each until it has passed once.
"""

import gc
import os
import random
import sys
import unittest
from importlib import import_module

from pyverbs.device import Context

# Some tests draw their attributes at random, and skip when they draw one that EFA lacks.
SEEDS = range(24)
ONLY = set(os.environ.get("ONLY", "").split())
passed = set()


def name_of(test):
    return test.id().removeprefix("tests.")


def cases_in(suite):
    for test in suite:
        yield from cases_in(test) if isinstance(test, unittest.TestSuite) else [test]


class ListingResult(unittest.TextTestResult):
    def addSuccess(self, test):
        super().addSuccess(test)
        passed.add(name_of(test))
        print("passed", name_of(test), flush=True)

    def stopTest(self, test):
        super().stopTest(test)
        # The collector clears the weak references through which a context closes its objects first, and pyverbs
        # would then destroy those in a context that it has freed.
        for context in [it for it in gc.get_objects(0) if issubclass(type(it), Context)]:
            context.close()
        gc.collect(1)


def passes(seed):
    if ONLY and ONLY <= passed:
        return True
    gc.collect()
    random.seed(seed)
    cases = cases_in(unittest.defaultTestLoader.loadTestsFromModule(import_module("tests")))
    suite = unittest.TestSuite(test for test in cases if not ONLY or name_of(test) in ONLY - passed)
    return unittest.TextTestRunner(resultclass=ListingResult).run(suite).wasSuccessful()


# A collection between a failed verb and the reading of errno would run destructors that change it.
gc.disable()
sys.path[:0] = [".", "tests"]
import_module("args_parser").parser.parse_args()
sys.exit(0 if all(map(passes, SEEDS)) else 1)
