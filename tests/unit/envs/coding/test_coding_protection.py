from envs.sandbox.protection import select_protected_files
from envs.sandbox.task import Check


def test_select_protected_files_excludes_file_named_in_prompt_from_helpers():
    files = {"src/calc.py": "", "harness.py": ""}
    protection = select_protected_files(Check(command="true"), files, "Fix src/calc.py.", lambda *_: True)
    assert protection.helper_files == ["harness.py"]
