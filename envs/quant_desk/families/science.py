"""Natural science: kinetics, amounts, acidity and decay."""

from decimal import Decimal

from envs.quant_desk.families.family import AmbiguousInstanceError, DecimalAnswer, Domain, Problem, make_num_spec
from envs.quant_desk.families.seeded_random import SeededRandom

domain = Domain("science")

MOLAR_MASSES = (
    ("H2O", "18.02"),
    ("NH3", "17.03"),
    ("CO2", "44.01"),
    ("NaOH", "40.00"),
    ("NaCl", "58.44"),
    ("KCl", "74.55"),
    ("NaHCO3", "84.01"),
    ("H2SO4", "98.08"),
    ("CaCO3", "100.09"),
    ("CuSO4", "159.61"),
    ("AgNO3", "169.87"),
    ("C6H12O6", "180.16"),
)
HALF_LIVES = (
    ("cobalt-60", "5.27", "years"),
    ("tritium", "12.3", "years"),
    ("strontium-90", "28.8", "years"),
    ("caesium-137", "30.1", "years"),
    ("radon-222", "3.82", "days"),
    ("iodine-131", "8.02", "days"),
    ("phosphorus-32", "14.3", "days"),
    ("iridium-192", "73.8", "days"),
    ("technetium-99m", "6.01", "hours"),
    ("sodium-24", "15.0", "hours"),
)
MAX_PH = Decimal("5.4")
"""The pH above which the autoionization of water can change the second decimal."""


def compute_rate_constant(initial: Decimal, final: Decimal, minutes: int) -> Decimal:
    return (initial / final).ln() / minutes


def compute_moles(grams: Decimal, molar_mass: Decimal) -> Decimal:
    return grams / molar_mass


def compute_diluted_ph(volume: int, molarity: Decimal, final_volume: int) -> Decimal:
    return -(molarity * volume / final_volume).log10()


def compute_remaining_mass(mass: int, half_life: Decimal, elapsed: Decimal) -> Decimal:
    return mass / 2 ** (elapsed / half_life)


@domain.register_family("sc-rate-const", "easy", make_num_spec(0.01))
def _generate_rate_constant_problem(rng: SeededRandom) -> Problem:
    initial, minutes = rng.draw_decimal(0.2, 2.5, 2), rng.draw_int(3, 60)
    final = rng.draw_decimal(0.02, 0.85 * float(initial), 2)
    question = (
        f"A reactant falls from {initial} mol/L to {final} mol/L in {minutes} minutes. The decay is first order, "
        "so k = ln(start / end) / time. What is k, per minute?"
    )
    return question, DecimalAnswer(compute_rate_constant(initial, final, minutes), 4)


@domain.register_family("sc-moles", "easy", make_num_spec(0.005))
def _generate_moles_problem(rng: SeededRandom) -> Problem:
    (compound, molar_mass), grams = rng.draw_item(MOLAR_MASSES), rng.draw_decimal(5, 500, 2)
    question = f"A sample of {compound} ({molar_mass} g/mol) weighs {grams} g. What amount is that, in moles?"
    return question, DecimalAnswer(compute_moles(grams, Decimal(molar_mass)), 3)


@domain.register_family("sc-ph", "medium", make_num_spec(0.01))
def _generate_ph_problem(rng: SeededRandom) -> Problem:
    volume, final_volume = rng.draw_int(2, 80), rng.draw_int(100, 2000, 50)
    molarity = Decimal(rng.draw_int(10, 99)).scaleb(-rng.draw_int(2, 5))
    ph = compute_diluted_ph(volume, molarity, final_volume)
    if ph > MAX_PH:
        raise AmbiguousInstanceError
    question = (
        f"A chemist takes {volume} mL of {molarity} mol/L {rng.draw_item(('HCl', 'HBr', 'HNO3'))}, which dissociates "
        f"fully, and adds water up to {final_volume} mL. Find the resulting pH."
    )
    return question, DecimalAnswer(ph, 2)


@domain.register_family("sc-half-life", "medium", make_num_spec(0.01))
def _generate_half_life_problem(rng: SeededRandom) -> Problem:
    (isotope, half_life, unit), mass = rng.draw_item(HALF_LIVES), rng.draw_int(100, 6000)
    elapsed = Decimal(half_life) * rng.draw_int(1, 10) / 2
    question = (
        f"A lab stores {mass} mg of {isotope}, which halves every {half_life} {unit}. "
        f"How many mg of it are left {elapsed} {unit} later?"
    )
    return question, DecimalAnswer(compute_remaining_mass(mass, Decimal(half_life), elapsed), 0)
