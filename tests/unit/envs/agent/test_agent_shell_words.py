import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs.agent.shell_words import iterate_commands, replace_words


def test_iterate_commands_skips_prefixes_comments_and_redirections():
    script = "A=1 env -i timeout 5s python 'my agent.py' > out; cat | mini -t \"$(cat)\" # not a command"
    assert list(iterate_commands(script)) == [["python", "my agent.py"], ["cat"], ["mini", "-t", "$(cat)"]]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("run 'a.py' --config=a.py <a.py", "run '/x y' --config='/x y' <'/x y'"),
        ('run "$(cat a.py)"', "run \"$(cat '/x y')\""),
        ("run 'read a.py first' b/a.py", "run 'read a.py first' b/a.py"),
        ("cat > a.py; run a.py", "cat > a.py; run a.py"),
    ],
)
def test_replace_words_replaces_only_whole_input_words(script, expected):
    assert replace_words(script, lambda _, value: "/x y" if value == "a.py" else None) == expected


@given(st.text("ab =$()'\"\\\n#>;&|", max_size=20))
def test_any_script_is_parsed_and_kept_without_replacements(script):
    assert replace_words(script, lambda *_: None) == script
    assert all(iterate_commands(script))


@given(st.lists(st.text("ab $()'\"\\\n#>;", max_size=6), max_size=4))
def test_quoted_arguments_round_trip(arguments):
    assert list(iterate_commands(shlex.join(["run", *arguments]))) == [["run", *arguments]]
