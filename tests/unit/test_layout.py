"""The structural rules in docs/architecture.md."""

import ast
import graphlib
import re

import pytest
from repository import ROOT

from envs.registry import ENVIRONMENTS

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path.read_text()
    for package in ("envs", "rollout", "trainer", "rollout_cli")
    for path in (ROOT / package).rglob("*.py")
}
TREES = {module: ast.parse(source) for module, source in SOURCES.items()}
FORBIDDEN_IMPORTS = {
    "envs": {"rollout", "trainer", "rollout_cli", "torch", "ray", "transformers"},
    "rollout": {"trainer", "rollout_cli"},
    "trainer": {"rollout_cli"},
}
PRIVATE_API_PATTERNS = {
    "rollout.cluster.ray_internals": r"\bray\.(_|core\.|experimental)",
    "rollout.model.torch_internals": r"\btorch(\.\w+)*\._[a-z]",
    "rollout.model.transformers_internals": r"\._attn_implementation|_no_split_modules|core_model_loading",
    "rollout.policy.vllm_internals": r"\bvllm\.(v1|model_executor)|\.model_runner",
}


def walk_runtime_nodes(node):
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield child
            yield from walk_runtime_nodes(child)


def list_imports(module, walk=ast.walk):
    names = set()
    for node in walk(TREES[module]):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            submodules = (f"{node.module}.{alias.name}" for alias in node.names)
            names.update(name if name in SOURCES else node.module for name in submodules)
    return names


def is_inside(module, package):
    return f"{module}.".startswith(f"{package}.")


def list_package_imports(package):
    return {name for module in SOURCES if is_inside(module, package) for name in list_imports(module)}


@pytest.mark.parametrize("package", FORBIDDEN_IMPORTS)
def test_package_imports_only_lower_packages(package):
    imported = {name.partition(".")[0] for name in list_package_imports(package)}
    assert "envs" in imported
    assert not imported & FORBIDDEN_IMPORTS[package]


def test_modules_have_no_import_cycle():
    graph = {module: list_imports(module, walk_runtime_nodes) & SOURCES.keys() for module in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_support_package_imports_only_errors_from_the_project():
    imported = list_package_imports("envs.support") & SOURCES.keys()
    assert {name for name in imported if not is_inside(name, "envs.support")} == {"envs.errors"}


def is_name_comparison(node, name):
    source = ast.unparse(node)
    return repr(name) in source and ".cmdline()" not in source  # Ray's daemons include processes named "agent".


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_builtin_environment_is_used_only_through_the_registry(name):
    package = f"envs.{name}"
    users = {
        module
        for module, tree in TREES.items()
        if any(is_inside(imported, package) for imported in list_imports(module))
        or any(isinstance(node, ast.Compare) and is_name_comparison(node, name) for node in ast.walk(tree))
    }
    quant_desk_commands = {f"rollout_cli.commands.{command}" for command in ("grade", "serve_env", "tasks")}
    expected = quant_desk_commands if name == "quant_desk" else set()
    assert {module for module in users if not is_inside(module, package)} == expected


def test_learner_imports_no_algorithm():
    imported = list_package_imports("trainer.learner")
    assert {name for name in imported if name.startswith(("trainer.losses", "trainer.advantages"))} == {
        "trainer.losses.base"
    }


@pytest.mark.parametrize("module", PRIVATE_API_PATTERNS)
def test_private_api_is_confined_to_one_module(module):
    assert [name for name, source in SOURCES.items() if re.search(PRIVATE_API_PATTERNS[module], source)] == [module]


def test_source_does_not_import_unittest():
    assert not [module for module in SOURCES if any(is_inside(name, "unittest") for name in list_imports(module))]
