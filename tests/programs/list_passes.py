"""Runs the rdma-core suite in ./tests, prints the name of each test that passes, and fails if any fails."""

import sys
import unittest
from importlib import import_module


class ListingResult(unittest.TextTestResult):
    def addSuccess(self, test):
        super().addSuccess(test)
        print("passed", test.id().removeprefix("tests."), flush=True)


sys.path[:0] = [".", "tests"]
from args_parser import parser  # noqa: E402

parser.parse_args()
runner = unittest.TextTestRunner(resultclass=ListingResult)
unittest.main(module=import_module("tests"), argv=sys.argv[:1], testRunner=runner)
