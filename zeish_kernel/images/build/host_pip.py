"""Runs the host's pip on behalf of another Python: `python host_pip.py MARKERS_JSON PIP_ARGUMENTS...`."""

import importlib
import json
import runpy
import sys


def _refuse_programs(event: str, arguments: tuple[object, ...]) -> None:
    # --only-binary doesn't cover a dependency that is given as a URL, whose setup.py pip would run.
    if event in ("subprocess.Popen", "os.exec", "os.posix_spawn", "os.system"):
        raise PermissionError("a package's code may not run on the host")


def main() -> None:
    environment = json.loads(sys.argv.pop(1))
    # With --python-version, pip still judges `; python_version < "3.12"` by the Python that it runs on.
    markers = importlib.import_module("pip._vendor.packaging.markers")
    vars(markers)["default_environment"] = environment.copy
    sys.addaudithook(_refuse_programs)
    runpy.run_module("pip", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
