"""Builds the one compiled file at install. Without a C compiler the install goes on, and `doctor` says so."""

import runpy
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ForwarderHook(BuildHookInterface):
    def initialize(self, version, build_data):
        forwarder = runpy.run_path(str(Path(self.root, "src/sureframe/backends/cuda/forwarder_build.py")))
        library = forwarder["LIBRARY"]
        if version != "editable":
            self._folder = tempfile.TemporaryDirectory()
            library = Path(self._folder.name, library.name)
        failure = forwarder["build"](library)
        if failure:
            self.app.display_warning(f"NVDEC's decode errors will go unseen, since {failure}")
        elif version != "editable":
            build_data["force_include"][str(library)] = f"sureframe/backends/cuda/{library.name}"
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
