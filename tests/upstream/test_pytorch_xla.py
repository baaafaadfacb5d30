import ast
from importlib.util import find_spec
from pathlib import Path


def test_torch_xla_still_sets_up_replication_from_a_local_rank_and_size():
    source = Path(find_spec("torch_xla").origin).parent / "_internal" / "pjrt.py"
    functions = {node.name: node for node in ast.parse(source.read_text()).body if isinstance(node, ast.FunctionDef)}

    assert [arg.arg for arg in functions["initialize_multiprocess"].args.args] == ["local_rank", "local_world_size"]
