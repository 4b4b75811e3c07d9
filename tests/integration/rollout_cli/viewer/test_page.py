"""`rollout view` in headless Chromium."""

import json
import shutil
import subprocess
import threading
from contextlib import ExitStack, contextmanager

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from processes import ROLLOUT, start_process
from viewer_dumps import MARKUP, THIRD_PARTY_ROW, add_evaluation, add_steps, write_agent_run, write_mixture_run

from envs.support.http_server import get_listener_url, open_listener
from rollout.run.directory import open_run
from rollout_cli.viewer.app import make_app
from trainer.sft.settings import SftSettings

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def shared_page():
    """One page for all tests, since each new one starts browser processes."""
    executable = shutil.which("chromium") or pytest.fail("These tests need chromium on the PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-quic"]).new_page()


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    run = add_steps(tmp_path_factory.mktemp("runs") / "run", 1, 30)
    add_evaluation(run, 0, [0, 1])
    add_evaluation(run, 30, [1, 0])
    return run


@contextmanager
def serve_in_thread(*directories):
    server = uvicorn.Server(uvicorn.Config(make_app(*directories), log_config=None))
    with open_listener("127.0.0.1", 0) as listener:
        url = get_listener_url(listener)
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serve_with_command(*directories):
    with start_process(ROLLOUT, "view", *directories, "--port", 0, stdout=subprocess.PIPE) as server:
        yield server.stdout.readline().split()[-1]


@pytest.fixture
def open_viewer(shared_page, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    @contextmanager
    def open_page(*directories, fragment="", serve=serve_in_thread):
        """Yield a page that shows `directories`. Assert that it requests no other host and logs no error."""
        page, requests, errors = shared_page, [], []
        listeners = {
            "request": lambda request: requests.append(request.url),
            "pageerror": lambda error: errors.append(error),
            "console": lambda message: "Failed to load" in message.text or errors.append(message.text),
        }
        with serve(*directories) as url, ExitStack() as stack:
            stack.callback(page.goto, "about:blank")
            for event, listener in listeners.items():
                page.on(event, listener)
                stack.callback(page.remove_listener, event, listener)
            page.set_viewport_size({"width": 1280, "height": 720})
            page.goto(f"{url}/#{fragment}")
            yield page
        assert (errors, [request for request in requests if not request.startswith(url)]) == ([], [])

    return open_page


def write_rows(path, rows):
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def set_fragment(page, fragment):
    page.goto(f"{page.url.partition('#')[0]}#{fragment}")


def search_phrase(page, phrase):
    page.get_by_label("Search").fill(phrase)
    page.keyboard.press("Enter")


def click_link(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def test_fine_tuning_run_shows_its_loss_curves_alone_and_in_a_comparison(open_viewer, finished_run, tmp_path):
    with open_run(tmp_path / "sft", "sft", SftSettings(steps=2), []) as run:
        write_rows(run.path / "metrics.jsonl", [{"step": step, "loss": 3 - step, "grad_norm": 1} for step in (1, 2)])
        write_rows(run.path / "eval.jsonl", [{"step": 0, "loss": 2.5}, {"step": 2, "loss": 1.5}])
    with open_viewer(run.path) as page:
        expect(page.locator("figure h2")).to_have_text(["Training loss", "Held-out loss", "Gradient norm"])
        expect(page.locator("figure .legend b")).to_have_text(["1", "1.5", "1"])
        expect(page.locator(".notice")).to_have_count(0)
    with open_viewer(run.path, finished_run) as page:
        expect(page.get_by_role("img", name="Held-out loss")).to_be_visible()


@pytest.mark.parametrize(
    ("metrics", "legend"), [({}, "sample 5learn"), ({"env_wait_seconds": 2}, "sample 3env 2learn")]
)
def test_step_time_separates_sampling_from_waiting_for_environments(open_viewer, tmp_path, metrics, legend):
    directory = add_steps(tmp_path / "run", 1, 1)
    (directory / "metrics.jsonl").unlink()
    write_rows(directory / "metrics.jsonl", [{"step": 1, "step_seconds": 9, "wait_seconds": 5} | metrics])
    with open_viewer(directory) as page:
        expect(page.locator("figure", has_text="by phase").locator(".legend")).to_contain_text(legend)


def test_page_navigates_from_chart_to_group_tokens(open_viewer, finished_run):
    with open_viewer(finished_run) as page:
        expect(page.locator("figure svg")).to_have_count(9)
        expect(page.locator(".notice")).to_have_count(0)
        expect(page.locator("figure", has_text="Entropy").locator(".legend")).to_have_text("nats/token 0.3step 30")
        page.get_by_role("img", name="Training reward").click()
        expect(page.locator(".pager")).to_have_text("4 episodes")
        step = page.get_by_label("From step").input_value()
        search_phrase(page, "FÜNF")
        expect(page.locator(".pager")).to_have_text("2 episodes")
        page.locator("tbody tr").first.click()
        expect(page.locator(".shared-prompt")).to_contain_text("What is 2 + 2?")
        best, worst = (page.locator(".episodes article").nth(index) for index in range(2))
        expect(best.locator(".message")).to_have_text(
            [
                f"Completion 1score 0.00no advantagefünf {step}",
                "FeedbackTry again.",
                "Completion 2score 1.00advantage +0.71four",
            ]
        )
        expect(worst).to_contain_text("advantage -0.71")
        click_link(page, "Tokens")
        expect(best.locator(".completion").last.locator(".token")).to_have_text(list("four"))
        expect(best.locator(".token").last).to_have_attribute("title", '"r": probability 25%, log -1.386')
        page.go_back()
        expect(best).to_contain_text("Feedback")


def test_tables_filter_sort_and_paginate(open_viewer, finished_run):
    with open_viewer(finished_run) as page:
        click_link(page, "Tasks")
        expect(page.locator(".pager")).to_have_text("2 tasks")
        click_link(page, "sum")
        expect(page.locator(".pager span")).to_have_text("1 to 50 of 60 episodes")
        click_link(page, "Next")
        expect(page.locator("tbody tr")).to_have_count(10)
        click_link(page, "Step ↓")
        expect(page.locator("tbody td").first).to_have_text("1")
        page.get_by_label("Minimum reward").fill("0.5")
        page.keyboard.press("Enter")
        expect(page.locator(".pager")).to_have_text("30 episodes")
        page.get_by_label("Stop reason").select_option("max_tokens")
        expect(page.locator(".pager")).to_have_text("0 episodes")
        page.goto(page.url + "&from_step=x")
        expect(page.get_by_role("alert")).to_contain_text("from_step: Input should be a valid integer")


def test_page_renders_markup_as_text_in_every_view(open_viewer, tmp_path):
    with open_viewer(add_steps(tmp_path / "run", 1, 1)) as page:
        for name, selector in (("Tasks", "tbody"), (f"odd {MARKUP}", "td code"), (f"odd {MARKUP}", ".call")):
            click_link(page, name)
            expect(page.locator(selector).first).to_contain_text(MARKUP)
            expect(page.locator("main img, main script")).to_have_count(0)
        expect(page.locator("details").first).to_have_text(f"Reasoning{MARKUP}")
        click_link(page, "Tokens")
        expect(page.locator(".completion pre:has(.token)").first).to_have_text(MARKUP)
        expect(page).to_have_title("run · rollout view")


def test_page_updates_for_run_opened_before_first_step(open_viewer, tmp_path):
    with open_viewer(run := add_steps(tmp_path / "run", 1, 0)) as page:
        expect(page.locator(".notice")).to_contain_text("No episode is stored yet")
        add_steps(run, 1, 2)
        expect(page.locator(".tiles")).to_contain_text("2 of 40steps8episodes")
        (run / "eval/step-000002/data").mkdir(parents=True)
        (run / "eval/step-000002/data/part-000000.jsonl").write_text(json.dumps(THIRD_PARTY_ROW))
        (run / "eval.jsonl").write_text('{"step": 2, "reward": 0.5, "reward_low": 0.2, "reward_high": 0.7}\n')
        page.get_by_role("img", name="Held-out score").click()
        expect(page.locator(".pager")).to_have_text("1 episode")
        expect(page.get_by_label("Episodes of")).to_have_value("step-000002")


def test_table_counts_new_episodes_and_keeps_its_rows(open_viewer, tmp_path):
    with open_viewer(run := add_steps(tmp_path / "run", 1, 26), fragment="view=episodes&search=fünf") as page:
        expect(page.locator(".pager span")).to_have_text("1 to 50 of 52 episodes")
        page.get_by_label("Search").focus()
        add_steps(run, 27, 27)
        expect(button := page.locator("#new-episodes")).to_have_text("2 new episodes")
        expect(page.locator("tbody td").first).to_have_text("26")
        expect(page.get_by_label("Search")).to_be_focused()
        click_link(page, "Next")
        expect(page.locator("tbody td:first-child")).to_have_text(["1", "1"])
        button.click()
        expect(page.locator("tbody td:first-child")).to_have_text(["2", "2", "1", "1"])
        expect(button).to_be_hidden()
        page.locator("tbody tr").first.click()
        expect(page.locator(".episodes article")).to_have_count(2)
        add_steps(run, 28, 29)
        page.get_by_role("button", name="4 new episodes").click()
        expect(page.locator(".pager span")).to_have_text("1 to 50 of 58 episodes")


def test_group_counts_its_new_episodes(open_viewer, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [THIRD_PARTY_ROW])
    with open_viewer(path, fragment="view=group&file=a.jsonl&line=1") as page:
        expect(page.locator(".episodes article")).to_have_count(1)
        write_rows(path, [THIRD_PARTY_ROW] * 2)
        expect(button := page.locator("#new-episodes")).to_have_text("2 new in this group")
        expect(page.locator(".episodes article")).to_have_count(1)
        button.click()
        expect(page.locator(".episodes article")).to_have_count(3)


def test_search_has_scopes_and_marks_the_match(open_viewer, tmp_path):
    def make_row(completion, result):
        contents = {"system": "Use (x+y).", "user": "Add", "assistant": completion, "tool": result}
        return {"messages": [{"role": role, "content": content} for role, content in contents.items()]}

    rows = [make_row("a" * 2000 + " (X+Y) b", "ok"), make_row("no", "c (x+y)"), make_row("no", "ok")]
    with open_viewer(write_rows(tmp_path / "a.jsonl", rows), fragment="view=episodes") as page:
        search_phrase(page, "(x+y)")
        expect(page.locator("main nav a")).to_have_text(["completions (1)", "prompts (3)", "tools (1)", "anywhere (3)"])
        expect(page.locator("tbody mark")).to_have_text(["(X+Y)"])
        for scope, marked_text in (("completions (1)", "(X+Y) b"), ("tools (1)", "c (x+y)"), ("prompts (3)", "Use")):
            click_link(page, scope)
            page.locator("tbody tr", has_text=marked_text).first.click()
            expect(page.locator("article pre:has(mark)")).to_contain_text(marked_text)
            expect(page.locator("article mark")).to_be_in_viewport()
            page.go_back()


def test_narrow_window_shows_prompts_and_selected_episode(open_viewer, finished_run):
    with open_viewer(finished_run) as page:
        page.set_viewport_size({"width": 683, "height": 400})
        for tab in ("Tasks", "Episodes"):
            click_link(page, tab)
            expect(page.locator("th", has_text="Last step")).to_have_count(int(tab == "Tasks"))
            assert page.locator("td", has_text="What is 2 + 2?").first.bounding_box()["width"] > 500
            assert page.evaluate("document.documentElement.scrollWidth") == 683
        page.set_viewport_size({"width": 400, "height": 400})
        page.locator("tbody tr").first.click()  # It has the group's lowest reward, so it is displayed last.
        expect(page.locator(".episodes article:last-child.selected h2")).to_be_in_viewport()


def test_filters_keep_typed_text_and_clicks(open_viewer, finished_run):
    with open_viewer(finished_run, fragment="view=episodes&from_step=7&to_step=7") as page:
        expect(pager := page.locator(".pager span")).to_have_text("4 episodes")
        page.get_by_label("From step").fill("3")
        page.keyboard.press("Tab")
        expect(pager).to_have_text("20 episodes")
        page.keyboard.type("5\n")
        expect(pager).to_have_text("12 episodes")
        search_phrase(page, "fünf")
        expect(pager).to_have_text("6 episodes")
        page.keyboard.type(" 4\n")
        expect(pager).to_have_text("2 episodes")
        box = (search := page.get_by_label("Search")).bounding_box()
        search.click(position={"x": box["width"] - 15, "y": box["height"] / 2})  # The clear button.
        expect(pager).to_have_text("12 episodes")
        page.get_by_label("Task").fill("sum")
        page.get_by_role("link", name="Tasks", exact=True).click(delay=300)  # Pressing applies the filter.
        expect(pager).to_have_text("1 task")
        click_link(page, "Clear")
        expect(pager).to_have_text("2 tasks")
        expect(page.get_by_label("Task")).to_have_value("")


def test_task_stays_open_when_evaluation_changes(open_viewer, finished_run):
    with open_viewer(finished_run, fragment="view=episodes&source=step-000000") as page:
        click_link(page, "sum")
        expect(page.locator("article h2").first).to_contain_text("reward 0.00")
        for source, reward in (("step-000030", "1.00"), ("step-000000", "0.00")):
            page.get_by_label("Episodes of").select_option(source)
            expect(page.locator("tbody td:nth-child(2)")).to_have_text([reward] * 2)
            expect(page.locator("tbody a")).to_have_text(["sum"] * 2)


def test_back_button_returns_to_opened_row(open_viewer, finished_run):
    with open_viewer(finished_run, fragment="view=episodes") as page:
        (row := page.locator("tbody tr").nth(44)).click()
        expect(page.locator(".episodes")).to_be_visible()
        page.go_back()
        expect(row).to_be_in_viewport()
        expect(row).to_have_class("selected")


def test_page_shows_exact_rewards_and_small_advantages(open_viewer, tmp_path):
    rows = [
        THIRD_PARTY_ROW | {"metadata": {"reward": reward, "step_rewards": [0.996], "advantages": [0.004]}}
        for reward in (-0.5, 0, 1)
    ]
    with open_viewer(write_rows(tmp_path / "a.jsonl", rows)) as page:
        bar_labels = page.locator("figure", has_text="by reward").locator(".bar span:first-child")
        expect(bar_labels).to_have_text(["-0.50", "0.00", "1.00"])
        bar_labels.first.click()
        expect(page.locator(".pager")).to_have_text("1 episode")
        page.locator("tbody tr").click()
        expect(page.locator(".selected .badge")).to_have_text(["reward -0.50", "score 0.996", "advantage +0.004"])


def test_page_groups_and_decodes_third_party_rows(open_viewer, tmp_path):
    call = {"id": "c", "function": {"name": "run", "arguments": json.dumps({"code": 'print("é")'})}}
    messages = [
        {"role": "assistant", "content": "a\ud800b\U0001f600 \\ud800", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "ok"},
    ]
    rows = [{"messages": messages, "metadata": {"task_id": "t", "prompt_id": prompt_id}} for prompt_id in "ab"]
    with open_viewer(write_rows(tmp_path / "a.jsonl", rows), fragment="view=group&file=a.jsonl&line=1") as page:
        expect(page.locator(".episodes .message")).to_have_text(
            ['Completion 1a\ufffdb\U0001f600 \\ud800run()code: print("é")', "Result of runok"]
        )


def test_invalid_link_shows_message_under_header(open_viewer, finished_run):
    with open_viewer(finished_run, fragment="view=tasks&source=step-9") as page:
        expect(page.get_by_role("alert")).to_contain_text("one of the run's evaluations, got 'step-9'")
        click_link(page, "Episodes")
        expect(page.locator(".pager span")).to_have_text("1 to 50 of 120 episodes")
        set_fragment(page, "view=group&file=part-000000.jsonl&line=1&group_offset=99")
        expect(page.get_by_role("alert")).to_have_text("group_offset must be less than the number of rows, 2, got 99.")
        expect(page.locator("tbody")).to_have_count(0)
        click_link(page, "Overview")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_page_splits_mixture_by_label_and_shows_reward_terms(open_viewer, tmp_path):
    with open_viewer(write_mixture_run(tmp_path / "run")) as page:
        for title, legend in {
            "Training reward by label": "desk 0.3guess 0.7 at 1step 2",
            "Held-out reward by label": "desk 0.4guess 0.9step 2",
            "Term: grader": "training 0.5step 1",
            "Term: length": "training 0.25 at 1held out 0.125step 2",
        }.items():
            expect(page.locator("figure", has_text=title).locator(".legend")).to_have_text(legend)
        click_link(page, "Tasks")
        expect(page.locator("tbody td:nth-child(-n+7)")).to_have_text(
            ["desk/t", "desk", "2", "1", "1.00", "50%", "0.00", "guess/t", "guess", "2", "1", "1.00", "50%", "1.00"]
        )
        page.get_by_label("Label").select_option("guess")
        expect(page.locator(".pager")).to_have_text("1 task")
        click_link(page, "Episodes")
        page.get_by_label("Outcome").select_option("Incorrect")
        expect(page.locator("tbody td:nth-child(-n+5)")).to_have_text(["1", "guess/t", "guess", "0.50", "no"])
        page.locator("tbody tr").click()
        expect(page.locator(".selected :is(h2, .terms) .badge")).to_have_text(
            ["incorrect", "reward 0.50", "grader 0.00", "length 0.25"]
        )


def test_page_shows_and_searches_branches_of_agent(open_viewer, tmp_path):
    with open_viewer(write_agent_run(tmp_path / "run"), fragment="view=episodes") as page:
        expect(page.locator("td code")).to_have_text(["plan", "found", "other", "end"])
        search_phrase(page, "old")
        expect(page.locator("main nav a")).to_have_text(["completions (0)", "prompts (1)", "tools (0)", "anywhere (1)"])
        search_phrase(page, "found")
        page.locator("tbody tr").click()
        expect(page.locator(".branch mark")).to_have_text("found")
        expect(page.locator(".branch")).to_have_text(
            [
                "Branch 0: the main conversationCompletion 1plan↳ Branch 1 forks hereusermoreCompletion 4end",
                "Branch 1: forks from branch 0 after 2 messagesuserretryCompletion 3other",
                "Branch 2: a separate conversationuserSubassistant (not sampled)olduseraskCompletion 2found",
            ]
        )
        expect(page.locator(".episodes .message").last).to_have_text("The agent's answerprinted")
        click_link(page, "Tokens")
        expect(page.locator(".branch").nth(1)).to_have_text(
            "Branch 1: forks from branch 0 after 6 tokens5 tokens of contextretryCompletion 3other"
        )
        expect(page.locator(".token:is(.branch *)")).to_have_text(list("planendotherfound"))


def test_page_compares_curves_settings_and_tasks_of_two_runs(open_viewer, finished_run, tmp_path):
    add_evaluation(other := add_steps(tmp_path / "other", 1, 2, seed=7), 2, [0, 0.5])
    with open_viewer(finished_run, other, serve=serve_with_command) as page:
        legend = page.locator("figure", has_text="Entropy").locator(".legend")
        for axis, per_step in (("step", 1), ("seconds", 2), ("sampled tokens", 50)):
            click_link(page, axis)
            expect(legend).to_have_text(f"run 0.3other 0.02 at {2 * per_step}{axis} {30 * per_step:,}")
        expect(page.locator("tbody td")).to_have_text(["seed", "0", "7"])
        click_link(page, "Compare tasks")
        expect(page.locator("section th:first-child")).to_have_text(["Gained (0)", "Lost (1)"])
        page.get_by_label("after").select_option("run: step 0")
        expect(page.locator("section td")).to_have_text(
            [f"odd {MARKUP}", "0.00", "1.00", "+1.00", "sum", "1.00", "0.00", "-1.00"]
        )
        click_link(page, "sum")
        expect(page.locator("section .completion pre")).to_have_text(["four", "four", "five", "five"])
        click_link(page, "Episodes")
        page.get_by_label("Run").select_option("other")
        expect(page.locator(".pager")).to_have_text("8 episodes")


def test_notice_links_to_examples(open_viewer, tmp_path):
    run = add_steps(tmp_path / "run", 1, 20)
    (run / "metrics.jsonl").unlink()
    write_rows(run / "metrics.jsonl", [{"step": step, "cut_rate": 0.5 * (step > 10)} for step in range(1, 21)])
    with open_viewer(run) as page:
        expect(page.locator(".notice")).to_contain_text("truncated completions rose from 0% to 50%")
        click_link(page, "Examples")
        expect(page.locator(".pager")).to_have_text("40 episodes")


def test_page_shows_reasoning_and_tool_calls_of_third_party_dump(open_viewer, tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps(THIRD_PARTY_ROW) + "\n{oops\n")
    with open_viewer(tmp_path, serve=serve_with_command) as page:
        expect(page.locator(".notice")).to_contain_text("train.jsonl:2: Invalid JSON")
        click_link(page, "Episodes")
        click_link(page, "prompt_000000_abc")
        expect(page.locator(".episodes .message")).to_have_text(
            [
                'Completion 1ReasoningGröße firstwrite_file()content: say "hi"',
                "Result of write_fileok",
                "Completion 2Done",
            ]
        )
        cross_site_headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}
        cases = [("api/run?source=..", {}, 404), ("api/run", {"Host": "example.test"}, 403)]
        for path, headers, status in [*cases, ("", cross_site_headers, 200), ("api/run", cross_site_headers, 403)]:
            assert page.request.get(page.url.partition("#")[0] + path, headers=headers).status == status
