"""Runs the rdma-core suite in ./tests, prints the name of each test that passes, and fails if any fails."""

import random
import sys
import unittest
from importlib import import_module

# Some tests draw their attributes at random, and skip when they draw one that EFA lacks.
SEEDS = range(24)


class ListingResult(unittest.TextTestResult):
    def addSuccess(self, test):
        super().addSuccess(test)
        print("passed", test.id().removeprefix("tests."), flush=True)


def passes(seed):
    random.seed(seed)
    suite = unittest.defaultTestLoader.loadTestsFromModule(import_module("tests"))
    return unittest.TextTestRunner(resultclass=ListingResult).run(suite).wasSuccessful()


sys.path[:0] = [".", "tests"]
import_module("args_parser").parser.parse_args()
sys.exit(0 if all(map(passes, SEEDS)) else 1)
