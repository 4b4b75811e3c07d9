import pytest
from coding_agents import BUILTIN_REGISTRY, start_episode
from hypothesis import given, settings
from hypothesis import strategies as st


def test_builtin_tool_schemas_have_documented_parameters():
    signatures = {}
    for tool in BUILTIN_REGISTRY.schemas:
        schema = tool["function"]["parameters"]
        signatures[tool["function"]["name"]] = " ".join(
            f"{name}{'?' * (name not in schema.get('required', []))}:{parameter['type']}"
            for name, parameter in schema["properties"].items()
        )
    assert signatures == {
        "read_file": "file_path:string offset?:integer limit?:integer",
        "write_file": "file_path:string content:string",
        "edit_file": "file_path:string old_text:string new_text:string",
        "list_directory": "dir_path?:string",
        "search_code": "pattern:string file_pattern?:string",
        "run_command": "command:string timeout?:number",
    }


def test_read_file_applies_offset_and_limit():
    with start_episode({"a": "1\n2\r\n3\n4", "empty": ""}) as agent:
        assert agent.expect_result("read_file", file_path="/workspace/a", offset=None) == "1\n2\r\n3\n4"
        assert agent.expect_result("read_file", file_path="a", offset=2, limit=2) == "2\r\n3\n"
        assert agent.expect_result("read_file", file_path="a", offset=4, limit=10**30) == "4"
        assert agent.expect_result("read_file", file_path="empty") == "(empty)"
        assert agent.expect_error("read_file", file_path="a", offset=5) == "Error: a ends before line 5"


def test_commands_and_file_tools_can_modify_same_files():
    with start_episode() as agent:
        agent.expect_result("write_file", file_path="a/b/c", content="one\n")
        agent.run_shell(r"printf 'two\377\n' >> a/b/c; touch a/d; ln -s b/c a/link")
        agent.expect_result("edit_file", file_path="a/link", old_text="two", new_text="2")
        assert agent.run_shell("od -An -tx1 a/b/c") == " 6f 6e 65 0a 32 ff 0a\n"
        assert agent.expect_result("read_file", file_path="a/b/c") == "one\n2\ufffd\n"
        assert agent.expect_result("list_directory", dir_path="a") == "b/\nd\nlink"


def test_edit_file_requires_exactly_one_match():
    with start_episode({"a": "xxx"}) as agent:
        assert "more than once" in agent.expect_error("edit_file", file_path="a", old_text="xx", new_text="")
        assert "does not occur" in agent.expect_error("edit_file", file_path="a", old_text="y", new_text="")
        assert "at least 1 character" in agent.expect_error("edit_file", file_path="a", old_text="", new_text="y")
        assert agent.expect_result("read_file", file_path="a") == "xxx"


def test_search_code_filters_by_pattern_and_glob_without_shell_expansion():
    files = {
        "b.py": "x = 1\n-v $(touch ran)\n",
        "src/deep/a.py": "y = 22\n",
        "a.txt": "3\n",
        ".git/c.py": "4",
        "bin": "5\0",
    }
    with start_episode(files) as agent:
        assert agent.expect_result("search_code", pattern=r"\d") == "a.txt:1:3\nb.py:1:x = 1\nsrc/deep/a.py:1:y = 22\n"
        assert (
            agent.expect_result("search_code", pattern=r"\d$", file_pattern="*.py")
            == "b.py:1:x = 1\nsrc/deep/a.py:1:y = 22\n"
        )
        assert agent.expect_result("search_code", pattern=".", file_pattern="src/**/*.py") == "src/deep/a.py:1:y = 22\n"
        assert agent.expect_result("search_code", pattern=r"-v \$\(") == "b.py:2:-v $(touch ran)\n"
        assert agent.expect_result("search_code", pattern="$(touch ran)", file_pattern="$(touch ran)") == "(empty)"
        assert "parenthesis" in agent.expect_error("search_code", pattern="(")
        assert "ran" not in agent.expect_result("list_directory")


def test_search_code_returns_despite_catastrophic_backtracking():
    with start_episode({"a": "a" * 64 + "!\n"}, limits={"seconds": 0.5}) as agent:
        assert "aaa" not in agent.call_tool("search_code", pattern="^(a+)+$").content


def test_run_command_returns_exit_status_and_interleaved_streams():
    with start_episode() as agent:
        result = agent.expect_shell_error("echo a; echo b > /dev/stderr; cat /dev/stdin; echo c; exit 7")
        assert result == "Error: the command exited with status 7\na\nb\nc"
        assert "NUL" in agent.expect_shell_error("echo \0")
        assert "128 KB" in agent.expect_shell_error("#" * 2**17)


def test_file_tools_return_errors_for_special_files_and_invalid_paths():
    with start_episode() as agent:
        agent.run_shell(r"mkfifo fifo; mkdir directory; truncate -s 50M sparse; touch file $'\xff'")
        for name in ["fifo", "directory"]:
            assert "not a regular file" in agent.expect_error("read_file", file_path=name)
            assert "not a regular file" in agent.expect_error("write_file", file_path=name, content="")
        assert "larger than 4 MB" in agent.expect_error("read_file", file_path="sparse")
        assert agent.expect_error("list_directory", dir_path="fifo") == "Error: fifo: Not a directory"
        assert agent.expect_error("write_file", file_path="file/a", content="") == "Error: file/a: Not a directory"
        assert agent.expect_error("write_file", file_path="a" * 300, content="").endswith("File name too long")
        assert "NUL" in agent.expect_error("read_file", file_path="a\0")
        assert agent.expect_result("list_directory") == "directory/\nfifo\nfile\nsparse\n\ufffd"
        assert agent.expect_result("search_code", pattern="x") == "(empty)"


@pytest.fixture(scope="module")
def symlink_workspace(tmp_path_factory):
    """Yield an agent whose workspace has symlinks to an external directory, and that directory."""
    external_directory = tmp_path_factory.mktemp("external")
    (external_directory / "secret").write_text("classified")
    with start_episode({"directory/file": ""}) as agent:
        agent.run_shell(
            f"ln -s {external_directory} out; ln -s {external_directory}/secret secret; "
            f"ln -s {external_directory}/new new; ln -s loop loop; "
            "ln -s .. directory/up; ln -s .. up; ln -s out chain1200; "
            "python3 -c \"import os; [os.symlink(f'chain{n + 1}', f'chain{n}') for n in range(1200)]\""
        )
        yield agent, external_directory


@pytest.mark.parametrize(
    "path",
    ["{}/secret", "../../../../..{}/secret", "out/secret", "secret", "new", "loop/../secret", "chain0/secret", "up/a"],
)
def test_file_tools_reject_path_outside_workspace(symlink_workspace, path):
    agent, external_directory = symlink_workspace
    path = path.format(external_directory)
    expected_error = f"Error: {path} does not lead to a place inside the workspace"
    assert agent.expect_error("read_file", file_path=path) == expected_error
    assert agent.expect_error("write_file", file_path=path, content="") == expected_error
    assert agent.expect_error("edit_file", file_path=path, old_text="classified", new_text="") == expected_error
    assert agent.expect_error("list_directory", dir_path=path) == expected_error


def test_search_code_does_not_follow_symlinks(symlink_workspace):
    assert symlink_workspace[0].expect_result("search_code", pattern="classified") == "(empty)"


@settings(max_examples=150)
@given(st.lists(st.sampled_from(["..", ".", "directory", "file", "up", "out", "secret", "new", "loop"]), max_size=5))
def test_file_tools_never_access_external_directory_for_generated_paths(symlink_workspace, parts):
    agent, external_directory = symlink_workspace
    assert "classified" not in agent.call_tool("read_file", file_path="/".join(parts)).content
    agent.call_tool("write_file", file_path="/".join(parts), content="")
    assert {path.name: path.read_text() for path in external_directory.iterdir()} == {"secret": "classified"}
