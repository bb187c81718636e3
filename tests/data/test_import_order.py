from tests.test_architecture import imports

TOP_DOWN = ["inspection", "cleaning", "batching", "tokenization", "chat", "sources", "formats", "readers"]


def test_a_folder_of_data_imports_only_from_those_below_it():
    graph = imports()
    depth = {module: TOP_DOWN.index(module[1]) for module in graph if module[1:] and module[0] == "data"}
    upward = [
        (module, used)
        for module in depth
        for used in graph[module] & depth.keys()
        if depth[used] < depth[module]
    ]
    assert set(depth.values()) == set(range(len(TOP_DOWN)))
    assert not upward
