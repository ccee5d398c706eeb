"""Python runs this at its start. It lists the file of each module of ours that the process imports."""

import os
import sys
from importlib.machinery import PathFinder


class Tracer:
    @staticmethod
    def find_spec(name, path, target=None):
        if name.startswith("zeish_") and (spec := PathFinder.find_spec(name, path)):
            with open(os.path.join(os.environ["IMPORT_TRACES"], str(os.getpid())), "a") as trace:
                print(spec.origin, file=trace)


sys.meta_path.insert(0, Tracer)
