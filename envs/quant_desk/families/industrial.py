"""Industrial systems: units, sensors and tolerances."""

import statistics
from collections.abc import Iterable, Mapping
from decimal import Decimal

from envs.quant_desk.families.family import INT_GRADER, DecimalAnswer, Domain, Problem, make_num_spec
from envs.quant_desk.families.formatting import format_lines, format_time
from envs.quant_desk.families.seeded_random import SeededRandom

domain = Domain("industrial")

KW_PER_BTU_HOUR = Decimal("0.000293071")


def convert_to_kilowatts(btu_per_hour: int) -> Decimal:
    return btu_per_hour * KW_PER_BTU_HOUR


def compute_window_median(readings: Mapping[int, Decimal], start: int, end: int) -> Decimal:
    return statistics.median(value for time, value in readings.items() if start <= time <= end)


def compute_remaining_charge_percent(capacity: int, current: Decimal, hours: Decimal) -> Decimal:
    return 100 - 100 * current * hours / capacity


def count_out_of_tolerance(sizes: Iterable[Decimal], nominal: Decimal, tolerance: Decimal) -> int:
    return sum(abs(size - nominal) > tolerance for size in sizes)


@domain.register_family("in-btu-kw", "easy", make_num_spec(0.005))
def _generate_btu_problem(rng: SeededRandom) -> Problem:
    unit, btu = rng.draw_item(("boiler", "furnace", "kiln", "dryer", "heat pump")), rng.draw_int(5_000, 200_000)
    question = f"A {unit} puts out {btu} BTU/h, and each BTU/h is {KW_PER_BTU_HOUR} kW. What is its output in kW?"
    return question, DecimalAnswer(convert_to_kilowatts(btu), 2)


@domain.register_family("in-sensor-median", "medium", make_num_spec(0.002))
def _generate_sensor_median_problem(rng: SeededRandom) -> Problem:
    first_time, level = rng.draw_int(0, 840, 60), rng.draw_int(10, 90)
    readings = {first_time + 30 * index: rng.draw_decimal(level - 6, level + 6, 1) for index in range(18)}
    # The window ends between readings and contains an odd number of them, so the median is one reading.
    size = rng.draw_int(5, 9, 2)
    start = first_time + 30 * rng.draw_int(1, len(readings) - size - 1) - 15
    end = start + 30 * size
    table = format_lines(f"{format_time(time)} {value}" for time, value in readings.items())
    question = f"Take the readings between {format_time(start)} and {format_time(end)} and find their median."
    median = compute_window_median(readings, start, end)
    return f"Coolant temperature in Celsius:{table}{question}", DecimalAnswer(median, 1)


@domain.register_family("in-battery-soc", "easy", make_num_spec(0.005))
def _generate_battery_problem(rng: SeededRandom) -> Problem:
    capacity, hours = rng.draw_int(40, 400), rng.draw_decimal(1, 12, 1)
    emptying_current = capacity / float(hours)
    current = rng.draw_decimal(0.05 * emptying_current, 0.95 * emptying_current, 1)
    question = (
        f"A full {capacity} Ah battery supplies a steady {current} A for {hours} hours, with no losses. "
        "What percentage of its charge is left?"
    )
    return question, DecimalAnswer(compute_remaining_charge_percent(capacity, current, hours), 1)


@domain.register_family("in-parts-ooc", "medium", INT_GRADER)
def _generate_parts_problem(rng: SeededRandom) -> Problem:
    nominal, tolerance = rng.draw_decimal(8, 60, 1), rng.draw_decimal(0.03, 0.12, 2)
    limit = float(tolerance)
    # No size is exactly on a tolerance limit.
    deviations = [
        rng.draw_decimal(limit + 0.002, 2 * limit, 3) if is_outside else rng.draw_decimal(0, limit - 0.002, 3)
        for is_outside in rng.draw_flags(12)
    ]
    sizes = [nominal + rng.draw_item((-1, 1)) * deviation for deviation in deviations]
    table = format_lines(f"#{number} {size}" for number, size in enumerate(sizes, 1))
    question = f"A shaft passes if it is within {tolerance} mm of {nominal} mm. One batch measures:{table}"
    return f"{question}Count the shafts that fail.", count_out_of_tolerance(sizes, nominal, tolerance)
