import decimal
from collections import Counter
from decimal import Decimal
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from repository import ROOT

from envs.errors import InputError
from envs.quant_desk import generate_tasks, prepare_task
from envs.quant_desk.families import FAMILIES
from envs.quant_desk.families.family import (
    INT_GRADER,
    AmbiguousInstanceError,
    DecimalAnswer,
    Family,
    make_num_spec,
    round_unambiguous,
)
from envs.quant_desk.families.seeded_random import SeededRandom
from envs.quant_desk.generator import generate_family_tasks
from envs.rewards.constant_baseline import find_best_constant_answers
from envs.tasks import Task, write_tasks

parametrize_families = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.id)

# The card's ids by difficulty and grader; a number is the tolerance of a num grader.
PUBLISHED_FAMILIES = {
    ("easy", "int"): "se-log-5xx se-pyexpr se-log-errors of-long-words ma-edges ma-modpow cy-cidr cy-subnet",
    ("medium", "int"): "se-log-uniq-ip se-ipv4-count in-parts-ooc ma-triangles ma-recurrence",
    ("easy", 0.001): "of-invoice",
    ("easy", 0.005): "in-btu-kw in-battery-soc sc-moles fi-loan fi-simple-int",
    ("easy", 0.01): "sc-rate-const fi-cagr",
    ("medium", 0.001): "of-expense",
    ("medium", 0.002): "in-sensor-median fi-tax",
    ("medium", 0.005): "me-ppm",
    ("medium", 0.01): "sc-ph sc-half-life fi-npv",
    ("easy", "string"): "cy-b64 me-srt-shift me-readtime",
    ("medium", "string"): "of-meeting cy-bruteforce",
    ("medium", "json_fields"): "se-json-patch",
    ("medium", "set"): "ma-set-int",
    ("medium", "choice"): "cy-acl",
}
DOMAINS = {"se": "software", "in": "industrial", "sc": "science", "of": "office"}
DOMAINS |= {"fi": "finance", "ma": "math", "cy": "cybersecurity", "me": "media"}
SMALL_FAMILY = Family("small", "math", "easy", INT_GRADER, lambda rng: (f"Say 1, not {rng.draw_int(2, 41)}.", 1))


def test_generated_families_match_the_dataset_card():
    assert {
        task.task_id: (task.domain, task.difficulty, task.grader.get("rel_tol", task.grader["type"]))
        for task in generate_tasks(1, 0)
    } == {name: (DOMAINS[name[:2]], *kind) for kind, names in PUBLISHED_FAMILIES.items() for name in names.split()}


def test_generate_tasks_with_seed_zero_reproduces_tasks_jsonl(tmp_path):
    assert write_tasks(generate_tasks(1, 0), tmp_path / "tasks.jsonl") == 36
    assert (tmp_path / "tasks.jsonl").read_bytes() == (ROOT / "tasks.jsonl").read_bytes()


@settings(derandomize=True, max_examples=10, deadline=None)
@given(st.integers())
def test_generate_tasks_with_any_seed_yields_distinct_gradable_tasks(seed):
    train, test = (list(generate_tasks(3, seed, split)) for split in ("train", "test"))
    for task in train + test:
        assert prepare_task(task) == task
    assert len({task.task_id for task in train + test}) == len({task.prompt for task in train + test}) == 6 * 36
    assert {task.split for task in test} == {"test"}
    assert list(generate_tasks(1, seed)) == train[:36] != list(generate_tasks(1, seed + 1))


def test_generate_tasks_ignores_the_callers_decimal_context():
    expected = list(generate_tasks(3, 0))
    with decimal.localcontext(prec=3, rounding=decimal.ROUND_DOWN):
        assert list(generate_tasks(3, 0)) == expected


def test_exhausted_family_raises_and_its_splits_are_disjoint():
    def collect_all_prompts(seed, split):
        prompts = []
        with pytest.raises(InputError, match=f"small exhausted its distinct {split} prompts"):
            for task in generate_family_tasks(SMALL_FAMILY, seed, split):
                prompts.append(task.prompt)
        return sorted(prompts)

    train, test = collect_all_prompts(1, "train"), collect_all_prompts(2, "test")
    assert (train, test) == (collect_all_prompts(3, "train"), collect_all_prompts(4, "test"))
    assert len(train + test) == len({*train, *test}) == 40


@pytest.mark.parametrize(("instances", "split"), [(0, "train"), (1, "validation")])
def test_generate_tasks_rejects_invalid_arguments_before_iteration(instances, split):
    with pytest.raises(InputError, match="must be"):
        generate_tasks(instances, 0, split)


@parametrize_families
def test_family_rarely_repeats_a_prompt_in_1000_draws(family):
    # 1,000 draws from 100,000 equally likely prompts repeat 5 times on average.
    rng, prompts = SeededRandom("space"), []
    while len(prompts) < 1000:
        try:
            prompts.append(family.draw_instance(rng)[0])
        except AmbiguousInstanceError:
            continue
    assert len(prompts) - len(set(prompts)) < 5


@pytest.mark.parametrize("value", ["2.345", "-2.345", "2.3454", "2.3446"])
def test_round_unambiguous_rejects_a_value_near_a_midpoint(value):
    with pytest.raises(AmbiguousInstanceError):
        round_unambiguous(Decimal(value), 2)


def test_draw_instance_rejects_a_gold_that_fails_the_unrounded_value():
    with pytest.raises(AmbiguousInstanceError):
        Family(
            "coarse", "math", "easy", make_num_spec(0.01), lambda rng: ("?", DecimalAnswer(Decimal("7.3"), 0))
        ).draw_instance(SeededRandom(""))


@parametrize_families
def test_best_constant_answer_scores_low_in_every_family(family):
    tasks = list(islice(generate_family_tasks(family, 1, "train"), 100))
    if family.grader["type"] == "choice":
        assert all(38 <= count <= 62 for count in Counter(task.gold for task in tasks).values())
        return
    # At a tolerance of 1%, the widest band gives 0.2 to anything from zero to twice the gold.
    limit = 0.32 if family.grader.get("rel_tol") == 0.01 else 0.22
    assert find_best_constant_answers(tasks, attempts=1)[0][1] < limit


def test_best_constant_answers_score_low_across_families():
    (_, first_attempt_reward), _, (_, third_attempt_reward) = find_best_constant_answers(
        list(generate_tasks(12, 1)), attempts=3
    )
    assert first_attempt_reward < 0.08 and third_attempt_reward < 0.16


def test_find_best_constant_answers_reports_cumulative_rewards():
    tasks = [Task(task_id="t", prompt="p", gold=gold, grader=INT_GRADER) for gold in ("5", "5", "5", "700")]
    assert find_best_constant_answers(tasks, attempts=2) == [("5", 0.75), ("700", 1)]
