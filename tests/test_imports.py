"""`lint-imports` orders the folders. This orders the modules, wherever they are."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside a function, and those for types alone, count too. A `CycleError` names the circle."""
    graph = grimp.build_graph("zeish_kernel", "zeish_provisioner", "zeish_guest", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("zeish_kernel.store.store") < order.index("zeish_provisioner.local")
