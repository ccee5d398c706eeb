"""Writes what `zeish install --project` and `%vm keep` leave, with copies of `tiny` for their builds."""

import shutil
from pathlib import Path

from zeish_kernel.base.home import Home
from zeish_kernel.images import catalog
from zeish_kernel.images.projects import Project

home = Home()
project, tiny = Project(home, Path.cwd()), catalog.find(home, "tiny")
for name in (project.image, project.kept_image):
    copy = Path(shutil.copyfile(tiny.root, "copy.squashfs"))
    catalog.adopt(home, copy, name=name, python=tiny.python, env={}, workdir="", user="")
project.update(digest=project.digest(), base="tiny", imports=["scipy"])
project.update(kept={"six": "1.17.0"}, kept_on=tiny.id)
