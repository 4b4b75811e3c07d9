"""Finance: loans, discounting, growth and tax. Rates are in percent."""

from collections.abc import Iterable, Sequence
from decimal import Decimal

from envs.quant_desk.families.family import DecimalAnswer, Domain, Problem, make_num_spec
from envs.quant_desk.families.formatting import format_lines
from envs.quant_desk.families.seeded_random import SeededRandom

domain = Domain("finance")


def compute_monthly_payment(principal: int, yearly_rate: Decimal, months: int) -> Decimal:
    rate = yearly_rate / 1200
    return principal * rate / (1 - (1 + rate) ** -months)


def compute_net_present_value(flows: Sequence[int], rate: Decimal) -> Decimal:
    return Decimal(sum(flow / (1 + rate / 100) ** year for year, flow in enumerate(flows)))


def compute_growth_rate(start: int, end: int, years: int) -> Decimal:
    return 100 * (((Decimal(end) / start).ln() / years).exp() - 1)


def compute_income_tax(income: int, bands: Iterable[tuple[int, int]], top_rate: int) -> Decimal:
    """Return the tax on `income`. `bands` are ascending (width, rate) pairs; `top_rate` applies above them."""
    cents = 0
    for width, rate in bands:
        taxed = min(income, width)
        cents += taxed * rate
        income -= taxed
    return Decimal(cents + income * top_rate) / 100


def compute_simple_interest(principal: int, yearly_rate: Decimal, months: int) -> Decimal:
    return principal * yearly_rate * months / 1200


@domain.register_family("fi-loan", "easy", make_num_spec(0.005))
def _generate_loan_problem(rng: SeededRandom) -> Problem:
    principal, rate, months = rng.draw_int(3_000, 90_000, 100), rng.draw_decimal(2, 15, 1), rng.draw_int(12, 84, 6)
    question = (
        f"A shop borrows P = ${principal:,} for n = {months} months at {rate}% a year. With i a twelfth of that rate, "
        "each instalment is P * i / (1 - (1 + i)^-n). How many dollars is that?"
    )
    return question, DecimalAnswer(compute_monthly_payment(principal, rate, months), 2)


@domain.register_family("fi-npv", "medium", make_num_spec(0.01))
def _generate_npv_problem(rng: SeededRandom) -> Problem:
    cost, rate = rng.draw_int(2_000, 20_000, 100), rng.draw_int(3, 15)
    returns = [100 * rng.draw_int(cost // 700, cost // 200) for _ in range(4)]
    question = (
        f"A machine costs ${cost:,} now. At the ends of the next four years it returns, in order, "
        f"{', '.join(f'${flow:,}' for flow in returns)}. Discounting at {rate}% a year, "
        "find the purchase's net present value in dollars, with its sign."
    )
    return question, DecimalAnswer(compute_net_present_value([-cost, *returns], Decimal(rate)), 2)


@domain.register_family("fi-cagr", "easy", make_num_spec(0.01))
def _generate_cagr_problem(rng: SeededRandom) -> Problem:
    start, years = rng.draw_int(2_000, 90_000, 100), rng.draw_int(2, 8)
    # Drawing the rate, not the end value, spreads the answers evenly.
    end = int(round(start * (1 + rng.draw_decimal(0.03, 0.4, 4)) ** years, -2))
    question = (
        f"A fund was worth ${start:,}, and {years} years later ${end:,}. "
        "By what percentage did it grow each year, compounded?"
    )
    return question, DecimalAnswer(compute_growth_rate(start, end, years), 1)


@domain.register_family("fi-tax", "medium", make_num_spec(0.002))
def _generate_tax_problem(rng: SeededRandom) -> Problem:
    bands = [
        (rng.draw_int(8_000, 15_000, 1000), 0),
        (rng.draw_int(15_000, 30_000, 1000), rng.draw_int(8, 15)),
        (rng.draw_int(30_000, 50_000, 1000), rng.draw_int(18, 26)),
    ]
    income, top_rate = rng.draw_int(20_000, 180_000, 100), rng.draw_int(30, 45)
    rows = [f"{rate}% on the {'next' if index else 'first'} ${width:,}" for index, (width, rate) in enumerate(bands)]
    table = format_lines([*rows, f"{top_rate}% on the rest"])
    question = f"Income is taxed in bands:{table}How many dollars does someone who earns ${income:,} owe?"
    return question, DecimalAnswer(compute_income_tax(income, bands, top_rate), 2)


@domain.register_family("fi-simple-int", "easy", make_num_spec(0.005))
def _generate_simple_interest_problem(rng: SeededRandom) -> Problem:
    principal, rate, months = rng.draw_int(1_000, 40_000, 100), rng.draw_decimal(1, 9, 1), rng.draw_int(3, 60)
    question = (
        f"A deposit of ${principal:,} earns {rate}% a year, never compounded. "
        f"How many dollars of interest has it earned in {months} months?"
    )
    return question, DecimalAnswer(compute_simple_interest(principal, rate, months), 2)
