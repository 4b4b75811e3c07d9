"""Independent floating-point solvers that recompute every family's gold from the prompt text alone."""

import base64
import json
import math
import re
from collections import Counter
from ipaddress import ip_address, ip_interface, ip_network
from itertools import islice, permutations

import pytest

from envs.quant_desk.families import FAMILIES
from envs.quant_desk.generator import generate_family_tasks


def parse_numbers(text):
    return [float(number.replace(",", "")) for number in re.findall(r"(?<![\w.])\d+(?:,\d{3})*(?:\.\d+)?", text)]


def parse_integers(text):
    return [int(number) for number in re.findall(r"\d+", text)]


def get_rows(prompt):
    return prompt.split("\n")[1:-1]


def get_question(prompt):
    return prompt.split("\n")[-1]


def parse_minutes(text):
    return [60 * int(hour) + int(minute) for hour, minute in re.findall(r"(\d\d):(\d\d)", text)]


def make_formula_solver(function):
    """Return a solver that calls `function` with the prompt's first numbers, one per parameter."""
    return lambda prompt: function(*parse_numbers(prompt)[: function.__code__.co_argcount])


def parse_graph(prompt):
    return [json.loads(row.partition(":")[2]) for row in get_rows(prompt)]


def solve_json_patch(prompt):
    document = json.loads(get_rows(prompt)[0])
    for verb, key, value in re.findall(r'- (\w+) "(\w+)"(?:.* (?:value|item) (.*))?', prompt):
        if verb == "delete":
            document.pop(key)
        elif verb == "extend":
            document[key].append(json.loads(value))
        else:
            document[key] = json.loads(value)
    return json.dumps(dict(sorted(document.items()))).replace(" ", "")


def is_ipv4(text):
    try:
        return ip_address(text).version == 4
    except ValueError:
        return False


def solve_sensor_median(prompt):
    start, end = parse_minutes(get_question(prompt))
    assert not {start, end} & set(parse_minutes(" ".join(get_rows(prompt))))
    window = sorted(float(row.split()[1]) for row in get_rows(prompt) if start < parse_minutes(row)[0] < end)
    assert len(window) % 2 == 1
    return window[len(window) // 2]


def solve_parts(prompt):
    tolerance, nominal = parse_numbers(prompt)[:2]
    margins = [abs(parse_numbers(row)[1] - nominal) - tolerance for row in get_rows(prompt)]
    assert min(map(abs, margins)) > 0.001
    return sum(margin > 0 for margin in margins)


def solve_half_life(prompt):
    mass, _, rest = prompt.partition(",")
    period, elapsed = parse_numbers(rest)[:2]
    return parse_numbers(mass)[0] * 0.5 ** (elapsed / period)


def solve_invoice(prompt):
    fee, discount = parse_numbers(get_question(prompt))[:2]
    kept = [
        math.prod(parse_numbers(row)) for row in get_rows(prompt) if row.partition(":")[0] not in get_question(prompt)
    ]
    return (sum(kept) + fee) * (1 - discount / 100)


def solve_meeting(prompt):
    day_start, day_end, *times = parse_minutes(prompt)
    booked = {minute for begin, end in zip(times[::2], times[1::2], strict=True) for minute in range(begin, end)}
    length = parse_integers(get_question(prompt))[0]
    start = min(
        start for start in range(day_start, day_end - length + 1) if booked.isdisjoint(range(start, start + length))
    )
    return "{:02}:{:02}".format(*divmod(start, 60))


def solve_expenses(prompt):
    caps = {kind: int(cap) for cap, kind in re.findall(r"\$(\d+) for (\w+)", prompt)}
    return sum(min(parse_numbers(row)[0], caps[row.split()[0]]) for row in get_rows(prompt))


def solve_npv(prompt):
    cost, *returns, rate = parse_numbers(prompt)[:6]
    return sum(flow * (1 + rate / 100) ** -year for year, flow in enumerate(returns, 1)) - cost


def solve_tax(prompt):
    income, floor, previous, total = parse_numbers(get_question(prompt))[0], 0, 0, 0
    for rate, *width in map(parse_numbers, get_rows(prompt)):
        total += max(0, income - floor) * (rate - previous) / 100
        floor, previous = floor + sum(width), rate
    return total


def solve_triangles(prompt):
    graph = parse_graph(prompt)
    return sum(b in graph[a] and c in graph[b] and a in graph[c] for a, b, c in permutations(range(len(graph)), 3)) // 6


def solve_recurrence(prompt):
    _, first, _, factor, offset, steps = parse_integers(prompt)
    offset *= -1 if " - " in prompt else 1
    return first * factor**steps + offset * (factor**steps - 1) // (factor - 1)


def solve_cidr(prompt):
    network = ip_network(re.search(r"[\d.]+/\d+", prompt)[0])
    return sum(network[0] < ip_address(row) < network[-1] for row in get_rows(prompt))


def solve_acl(prompt):
    packet_protocol, address, packet_port = re.search(r"A (\w+) .* from (\S+) for port (\d+)", prompt).groups()
    for action, protocol, source, port in map(str.split, get_rows(prompt)):
        from_source = source == "any" or ip_address(address) in ip_network(source)
        if from_source and protocol in ("any", packet_protocol) and port in ("any", packet_port):
            return action
    raise AssertionError("no rule matches the packet")


def solve_brute_force(prompt):
    failures = Counter(re.findall(r"failed for (\S+)", prompt))
    [account] = [account for account, count in failures.items() if count == max(failures.values())]
    return account


def solve_subtitles(prompt):
    _, minute, second, milli = parse_integers(get_rows(prompt)[3 * parse_integers(get_question(prompt))[0] - 2])[:4]
    total = 60 * minute + second + milli / 1000 + parse_numbers(prompt)[0]
    return f"00:{total // 60:02.0f}:{total % 60:06.3f}".replace(".", ",")


def solve_image(prompt):
    channel = ["red", "green", "blue"].index(get_question(prompt).split()[2])
    return sum(parse_numbers(row)[channel] for row in get_rows(prompt)[3:]) / 12


SOLVERS = {
    "se-log-5xx": lambda prompt: sum(row.split()[3].startswith("5") for row in get_rows(prompt)),
    "se-log-uniq-ip": lambda prompt: len({row.split()[0] for row in get_rows(prompt)}),
    "se-pyexpr": lambda prompt: eval(get_rows(prompt)[0].removeprefix("print")),
    "se-json-patch": solve_json_patch,
    "se-ipv4-count": lambda prompt: sum(is_ipv4(row.split()[1]) for row in get_rows(prompt)),
    "se-log-errors": lambda prompt: prompt.count("[ERROR]"),
    "in-btu-kw": make_formula_solver(lambda btu, factor: btu * factor),
    "in-sensor-median": solve_sensor_median,
    "in-battery-soc": make_formula_solver(lambda capacity, current, hours: 100 * (1 - current * hours / capacity)),
    "in-parts-ooc": solve_parts,
    "sc-rate-const": make_formula_solver(lambda start, end, time: math.log(start / end) / time),
    "sc-moles": make_formula_solver(lambda molar_mass, grams: grams / molar_mass),
    "sc-ph": make_formula_solver(lambda volume, molarity, final: math.log10(final / volume / molarity)),
    "sc-half-life": solve_half_life,
    "of-invoice": solve_invoice,
    "of-meeting": solve_meeting,
    "of-long-words": lambda prompt: sum(
        len(word.strip('".')) >= parse_integers(prompt)[0] for word in get_rows(prompt)[0].split()
    ),
    "of-expense": solve_expenses,
    "fi-loan": make_formula_solver(
        lambda debt, n, rate: debt / sum((1 + rate / 1200) ** -(k + 1) for k in range(int(n)))
    ),
    "fi-npv": solve_npv,
    "fi-cagr": make_formula_solver(lambda start, years, end: 100 * (end / start) ** (1 / years) - 100),
    "fi-tax": solve_tax,
    "fi-simple-int": make_formula_solver(lambda deposit, rate, months: deposit * rate / 100 * months / 12),
    "ma-edges": lambda prompt: len({frozenset((a, b)) for a, others in enumerate(parse_graph(prompt)) for b in others}),
    "ma-triangles": solve_triangles,
    "ma-modpow": make_formula_solver(lambda base, exponent, modulus: int(base) ** int(exponent) % int(modulus)),
    "ma-recurrence": solve_recurrence,
    "ma-set-int": lambda prompt: (
        ",".join(str(n) for n in parse_integers(get_rows(prompt)[0]) if n in parse_integers(get_rows(prompt)[1]))
        or "none"
    ),
    "cy-cidr": solve_cidr,
    "cy-acl": solve_acl,
    "cy-b64": lambda prompt: base64.b64decode(get_rows(prompt)[0], validate=True).decode(),
    "cy-bruteforce": solve_brute_force,
    "cy-subnet": lambda prompt: ip_interface(re.search(r"[\d.]+/\d+", prompt)[0]).network.num_addresses - 2,
    "me-srt-shift": solve_subtitles,
    "me-ppm": solve_image,
    "me-readtime": make_formula_solver(lambda pace, words: "{}:{:02}".format(*divmod(round(60 * words / pace), 60))),
}


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.id)
def test_independent_solver_recomputes_the_gold_from_the_prompt(family):
    for task in islice(generate_family_tasks(family, 0, "train"), 100):
        answer = SOLVERS[family.id](task.prompt)
        if task.grader["type"] != "num":
            assert str(answer) == task.gold, task.prompt
            continue
        decimals = int(re.search(r"Report it to (?:(\d) decimal|the nearest integer)", task.prompt)[1] or 0)
        assert f"{answer:.{decimals}f}" == task.gold, task.prompt
        assert abs(answer - float(task.gold)) < 0.451 * 10**-decimals, "too close to a rounding midpoint"
        assert answer == pytest.approx(float(task.gold), rel=task.grader["rel_tol"] * 1.000001)
