"""Writes two images with a release's catalog: `default` from a given root, and `tiny` from a given layer.

A build would take minutes, and ends in these same calls.
"""

import json
import sys
from pathlib import Path

from zeish_kernel.images import catalog, squashfs
from zeish_kernel.images.tree import Tree

home = catalog.Home()  # its own module differs between releases
root, record, layer = Path(sys.argv[1]), json.loads(sys.argv[2]), Path(sys.argv[3])
catalog.adopt(home, root, name="default", **record)

tree, packed = Tree(), Path("tiny.squashfs").absolute()
tree.apply(layer)
squashfs.write(tree, packed)
catalog.adopt(home, packed, name="tiny", python="/bin/python", env={"A": "1"}, workdir="/srv", user="7:8")
