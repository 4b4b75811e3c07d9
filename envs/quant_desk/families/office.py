"""Office work: invoices, calendars, memos and expenses."""

import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal

from envs.quant_desk.families.family import INT_GRADER, STRING_GRADER, DecimalAnswer, Domain, Problem, make_num_spec
from envs.quant_desk.families.formatting import format_lines, format_time
from envs.quant_desk.families.seeded_random import SeededRandom

domain = Domain("office")

DAY_START, DAY_END, QUARTER_HOUR = 9 * 60, 17 * 60, 15
SERVICES = ("Audit", "Design", "Editing", "Hosting", "Printing", "Shipping", "Testing", "Training")
TEAMS = ("Design", "Finance", "Legal", "Research", "Sales", "Support")
MEMO_PARTS = (
    ("Send", "File", "Check", "Review", "Approve", "Forward", "Summarise", "Distribute"),
    ("the", "our", "each", "every", "another"),
    ("new", "late", "final", "annual", "updated", "regional", "temporary", "outstanding"),
    ("bill", "form", "order", "budget", "payment", "contract", "timesheet", "assessment"),
    ("today", "by noon", "this week", "before Monday", "tomorrow morning", "without further discussion"),
)


def compute_invoice_total(
    items: Mapping[str, tuple[int, Decimal]], replaced: str, flat_fee: int, discount: int
) -> Decimal:
    subtotal = sum(quantity * price for name, (quantity, price) in items.items() if name != replaced)
    return Decimal(subtotal + flat_fee) * (100 - discount) / 100


def find_earliest_slot(busy: Sequence[tuple[int, int]], length: int) -> int:
    """Return the first start of `length` minutes that overlaps no `busy` interval, in minutes after midnight."""
    starts = range(DAY_START, DAY_END - length + 1, QUARTER_HOUR)
    return next(start for start in starts if all(end <= start or start + length <= begin for begin, end in busy))


def count_long_words(text: str, min_length: int) -> int:
    return sum(len(word) >= min_length for word in re.findall("[A-Za-z]+", text))


def compute_refund(claims: Iterable[tuple[str, Decimal]], caps: Mapping[str, int]) -> Decimal:
    return Decimal(sum(min(amount, Decimal(caps[category])) for category, amount in claims))


@domain.register_family("of-invoice", "easy", make_num_spec(0.001))
def _generate_invoice_problem(rng: SeededRandom) -> Problem:
    names = rng.draw_sample(SERVICES, 4)
    items = {name: (rng.draw_item((1, 1, 2, 3, 8, 12)), rng.draw_decimal(20, 700, 2)) for name in names}
    replaced, flat_fee, discount = rng.draw_item(list(items)), rng.draw_int(50, 900, 10), rng.draw_int(5, 25, 5)
    table = format_lines(f"{name}: {quantity} at ${price}" for name, (quantity, price) in items.items())
    question = (
        f"A supplier bills (quantity at unit price):{table}It then swaps the whole {replaced} line for a single fee "
        f"of ${flat_fee}, and takes {discount}% off the new sum. How many dollars are due?"
    )
    return question, DecimalAnswer(compute_invoice_total(items, replaced, flat_fee, discount), 2)


@domain.register_family("of-meeting", "medium", STRING_GRADER)
def _generate_meeting_problem(rng: SeededRandom) -> Problem:
    length = rng.draw_int(30, 60, QUARTER_HOUR)
    # Bookings extend in both directions from a free slot, because a random calendar's first gap is usually early.
    slot = rng.draw_int(DAY_START, DAY_END - length, QUARTER_HOUR)
    busy = []
    end = slot
    while end > DAY_START:
        begin = max(DAY_START, end - rng.draw_int(45, 105, QUARTER_HOUR))
        busy.append((begin, end))
        end = begin - rng.draw_int(-QUARTER_HOUR, length - QUARTER_HOUR, QUARTER_HOUR)
    begin = slot + length
    while begin < DAY_END:
        end = min(DAY_END, begin + rng.draw_int(45, 105, QUARTER_HOUR))
        busy.append((begin, end))
        begin = end + rng.draw_int(-QUARTER_HOUR, length, QUARTER_HOUR)
    busy.sort()
    teams = rng.draw_sample(TEAMS, 3)
    intervals = [f"{format_time(begin)}-{format_time(end)}" for begin, end in busy]
    rows = [", ".join(intervals[index::3]) for index in range(3)]
    table = format_lines(f"{team}: {row}" for team, row in rng.draw_sample(zip(teams, rows, strict=True), 3))
    question = (
        f"Three teams work from {format_time(DAY_START)} to {format_time(DAY_END)} and are already booked at:{table}"
        f"Find the first time, as HH:MM, at which all three can start a {length}-minute call. Back-to-back is fine."
    )
    return question, format_time(find_earliest_slot(busy, length))


@domain.register_family("of-long-words", "easy", INT_GRADER)
def _generate_long_words_problem(rng: SeededRandom) -> Problem:
    memo = " ".join(" ".join(map(rng.draw_item, MEMO_PARTS)) + "." for _ in range(rng.draw_int(4, 8)))
    min_length = rng.draw_int(5, 8)
    question = f'A note to staff reads:\n"{memo}"\nCount its words of {min_length} or more letters, repeats included.'
    return question, count_long_words(memo, min_length)


@domain.register_family("of-expense", "medium", make_num_spec(0.001))
def _generate_expenses_problem(rng: SeededRandom) -> Problem:
    caps = {"food": rng.draw_int(30, 90, 5), "hotel": rng.draw_int(120, 300, 10), "taxi": rng.draw_int(25, 80, 5)}
    categories = [rng.draw_item(list(caps)) for _ in range(rng.draw_int(4, 7))]
    claims = [(category, rng.draw_decimal(0.5 * caps[category], 1.4 * caps[category], 2)) for category in categories]
    limits = ", ".join(f"${cap} for {category}" for category, cap in caps.items())
    receipts = format_lines(f"{category} ${amount}" for category, amount in claims)
    question = f"A firm refunds each receipt up to a limit: {limits}. The receipts are:{receipts}"
    return f"{question}How many dollars does it refund in all?", DecimalAnswer(compute_refund(claims, caps), 2)
