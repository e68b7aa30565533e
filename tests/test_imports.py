"""`lint-imports` checks the order of the packages. This checks the files within them."""

import graphlib

import grimp


def test_no_files_import_each_other_in_a_cycle():
    graph = grimp.build_graph("distnn", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # Raises CycleError, which lists the files.
    assert order.index("distnn.nn.module") < order.index("distnn.train.trainer")
