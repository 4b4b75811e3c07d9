"""Mathematics: graphs, modular arithmetic, recurrences and sets."""

from collections.abc import Iterable, Sequence
from itertools import combinations

from envs.quant_desk.families.family import INT_GRADER, Domain, Problem
from envs.quant_desk.families.formatting import format_lines
from envs.quant_desk.families.seeded_random import SeededRandom

domain = Domain("math")

Graph = Sequence[Sequence[int]]
"""An adjacency list."""

PRIMES = [number for number in range(19, 150) if all(number % divisor for divisor in range(2, 13))]


def count_edges(graph: Graph) -> int:
    return sum(map(len, graph)) // 2


def count_triangles(graph: Graph) -> int:
    return sum(b in graph[a] and c in graph[a] and c in graph[b] for a, b, c in combinations(range(len(graph)), 3))


def compute_modular_power(base: int, exponent: int, modulus: int) -> int:
    return pow(base, exponent, modulus)


def evaluate_recurrence(first: int, factor: int, offset: int, steps: int) -> int:
    term = first
    for _ in range(steps):
        term = factor * term + offset
    return term


def format_intersection(left: Iterable[int], right: Iterable[int]) -> str:
    return ",".join(map(str, sorted(set(left) & set(right)))) or "none"


def _draw_graph(rng: SeededRandom, vertex_count: int, edge_count: int) -> tuple[str, Graph]:
    graph: list[list[int]] = [[] for _ in range(vertex_count)]
    for a, b in sorted(rng.draw_sample(combinations(range(vertex_count), 2), edge_count)):
        graph[a].append(b)
        graph[b].append(a)
    table = format_lines(f"{vertex}: {neighbours}" for vertex, neighbours in enumerate(graph))
    return f"Each line names a vertex of an undirected graph, then its neighbours:{table}", graph


@domain.register_family("ma-edges", "easy", INT_GRADER)
def _generate_edges_problem(rng: SeededRandom) -> Problem:
    text, graph = _draw_graph(rng, 8, rng.draw_int(6, 20))
    return f"{text}Count the edges.", count_edges(graph)


@domain.register_family("ma-triangles", "medium", INT_GRADER)
def _generate_triangles_problem(rng: SeededRandom) -> Problem:
    text, graph = _draw_graph(rng, 7, rng.draw_int(9, 17))
    return f"{text}Count the triangles: sets of three vertices with an edge between each pair.", count_triangles(graph)


@domain.register_family("ma-modpow", "easy", INT_GRADER)
def _generate_modular_power_problem(rng: SeededRandom) -> Problem:
    modulus = rng.draw_item(PRIMES)
    base, exponent = rng.draw_int(2, modulus - 2), rng.draw_int(50, 999)
    question = f"What remainder does {base} to the power {exponent} leave when divided by {modulus}?"
    return question, compute_modular_power(base, exponent, modulus)


@domain.register_family("ma-recurrence", "medium", INT_GRADER)
def _generate_recurrence_problem(rng: SeededRandom) -> Problem:
    first, factor, steps = rng.draw_int(1, 99), rng.draw_int(2, 5), rng.draw_int(5, 10)
    offset = rng.draw_item((-1, 1)) * rng.draw_int(1, 99)
    rule = f"x(k+1) = {factor} * x(k) {'+' if offset > 0 else '-'} {abs(offset)}"
    return f"Let x(0) = {first} and {rule}. What is x({steps})?", evaluate_recurrence(first, factor, offset, steps)


@domain.register_family("ma-set-int", "medium", {"type": "set"})
def _generate_intersection_problem(rng: SeededRandom) -> Problem:
    shared_count = 0 if rng.draw_bool(0.05) else rng.draw_int(1, 4)
    numbers = rng.draw_sample(range(10, 100), 18 - shared_count)
    left, right = sorted(numbers[:9]), sorted(numbers[-9:])
    question = "Which numbers are in both? Separate them with commas, smallest first, or write none."
    return f"Two lists of numbers:{format_lines((left, right))}{question}", format_intersection(left, right)
