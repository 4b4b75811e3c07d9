"""Benchmark the default grader beside Math-Verify (`pip install math-verify`) on generated LaTeX answers.

Each grader runs in a new process. Time includes imports. CPU time and memory include subprocesses.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import time
from collections.abc import Callable

import psutil
from bench_options import parse_positive_int

# A gold, an equivalent answer in another form, and an incorrect answer. A, B and C become integers, and P is A * B.
TEMPLATES = [
    (r"\frac{A}{B}", r"\dfrac{A0}{B0}", r"\frac{B}{A}"),
    (r"A\sqrt{B}", r"\sqrt{B} \cdot A", r"B\sqrt{A}"),
    (r"\frac{A\sqrt{B}}{B}", r"\frac{A}{\sqrt{B}}", r"\frac{A}{B}"),
    (r"\frac{A\pi}{B}", r"\frac{A}{B}\pi", r"\frac{A}{B\pi}"),
    (r"x^2 + Ax", r"x(x + A)", r"x(x - A) + B"),
    (r"(x + A)(x + B)", r"x^2 + Ax + Bx + P", r"x^2 + Ax + P"),
    (r"A + Bi", r"Bi + A", r"A - Bi"),
    (r"\left( A, \frac{B}{C} \right)", r"(A, B/C)", r"(B/C, A)"),
    (r"(-\infty, A] \cup (B, \infty)", r"(B, \infty) \cup (-\infty, A]", r"(-\infty, A) \cup (B, \infty)"),
    (r"-A, B, C", r"C, -A, B", r"A, B, C"),
    (r"y = Ax + B", r"y - Ax = B", r"y = Bx + A"),
    (r"\ln P", r"\ln A + \ln B", r"\ln A - \ln B"),
    (r"\begin{pmatrix} A \\ B/C \end{pmatrix}", r"\begin{pmatrix} A \\ \frac{B}{C} \end{pmatrix}", r"(B/C, A)"),
    (r"\frac{A}{B + \sqrt{C}}", r"\frac{A0}{B0 + 10\sqrt{C}}", r"\frac{A}{B - \sqrt{C}}"),
]
Case = tuple[str, str, bool]


def generate_cases(count: int) -> list[Case]:
    """Return `count` cases with distinct golds and distinct answers. No answer has the text of its gold."""
    generator = random.Random(0)
    cases: dict[str, Case] = {}
    golds = set()
    while len(cases) < count:
        gold, *answers = generator.choice(TEMPLATES)
        a, b, c = sorted(generator.sample(range(2, 1000), 3))
        values = str.maketrans({"A": str(a), "B": str(b), "C": str(c), "P": str(a * b)})
        is_correct = generator.random() < 0.5
        gold, answer = gold.translate(values), answers[not is_correct].translate(values)
        if gold not in golds:
            golds.add(gold)
            cases[answer] = (gold, rf"Therefore the result is $\boxed{{{answer}}}$.", is_correct)
    return list(cases.values())


def load_grader(name: str) -> Callable[[str, str], bool]:
    if name == "math-verify":
        from math_verify import parse, verify  # type: ignore

        return lambda gold, completion: verify(parse(f"${gold}$"), parse(completion))
    from envs.rewards.scorer import Scorer

    return lambda gold, completion: Scorer(None, gold, is_json=False).score_content(completion) == 1


def measure_grader(name: str, count: int) -> dict[str, object]:
    cases = generate_cases(count)
    start_cpu_time, start_time = time.process_time(), time.perf_counter()
    grade_completion = load_grader(name)
    results = [(grade_completion(gold, completion), is_correct) for gold, completion, is_correct in cases]
    children = psutil.Process().children()
    cpu_seconds = time.process_time() - start_cpu_time + sum(sum(child.cpu_times()[:2]) for child in children)
    memory_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    memory_bytes += sum(child.memory_info().rss for child in children)
    return {
        "grader": name,
        "answers_per_cpu_second": round(count / cpu_seconds),
        "answers_per_second": round(count / (time.perf_counter() - start_time)),
        "memory_mib": round(memory_bytes / 2**20),
        "false_positives": results.count((True, False)),
        "false_negatives": results.count((False, True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=parse_positive_int, default=10_000, help="the number of answers")
    parser.add_argument("--grader", choices=["ours", "math-verify"], help="by default, both")
    options = parser.parse_args()
    if options.grader:
        print(json.dumps(measure_grader(options.grader, options.count)))
        return
    for name in ("ours", "math-verify"):
        subprocess.run([sys.executable, __file__, "--count", str(options.count), "--grader", name], check=True)


if __name__ == "__main__":
    main()
