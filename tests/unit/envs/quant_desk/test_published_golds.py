"""The solvers' results on the inputs of the Quant Desk dataset card, against the golds that it publishes."""

from decimal import Decimal
from ipaddress import IPv4Address, IPv4Network

import pytest

from envs.quant_desk.families import cybersecurity, finance, industrial, mathematics, media, office, science, software
from envs.quant_desk.families.cybersecurity import FirewallRule
from envs.quant_desk.families.family import round_unambiguous


def parse_decimals(text):
    return [Decimal(number) for number in text.split()]


PARTS = parse_decimals("24.969 24.876 25.025 24.890 24.995 24.950 25.059 24.897 25.140 24.872 24.870 25.052")
HOSTS = "10.20.1.44 10.20.3.200 10.20.4.9 10.19.255.1 10.20.0.1 10.20.5.12 10.21.0.7 10.20.2.77"
REDS = (79, 159, 242, 248, 167, 244, 46, 225, 12, 39, 185, 75)
EDGES = [[1, 4], [0], [4, 5], [5, 6], [0, 2, 5, 7], [2, 3, 4, 6], [3, 5], [4]]
TRIANGLES = [[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2, 4, 5], [3, 5], [3, 4, 6], [5]]
SETS = [12, 21, 29, 32, 35, 38, 50, 51, 58], [28, 29, 34, 38, 40, 47, 55, 63, 67]
DOCUMENT = {"active": True, "count": 14, "name": "alpha", "score": 9.5, "tags": ["x", "y"]}
EDITS = [("set", "count", 21), ("delete", "active", None), ("append", "tags", "z"), ("set", "owner", "ops")]
INVOICE = {"a": (12, Decimal(180)), "b": (1, Decimal(450)), "c": (1, Decimal("612.40")), "d": (1, Decimal(300))}
BUSY = [(540, 585), (630, 675), (780, 870), (960, 1020), (540, 600), (660, 720), (810, 900)]
BUSY += [(570, 630), (690, 750), (840, 990)]
CLAIMS = list(zip("aabbcc", parse_decimals("46.20 78.40 210 185 64 55"), strict=True))
RULES = [
    FirewallRule("deny", "tcp", IPv4Network("10.0.0.0/8"), 23),
    FirewallRule("allow", "tcp", IPv4Network("10.4.0.0/16"), 22),
    FirewallRule("deny", "tcp", None, 22),
    FirewallRule("allow", "tcp", IPv4Network("10.0.0.0/8")),
    FirewallRule("deny"),
]

PUBLISHED = {
    "se-pyexpr": (software.evaluate_expression, ("101101", (4, 9, 2), (7, 3)), "72"),
    "se-json-patch": (
        software.apply_json_edits,
        (DOCUMENT, EDITS),
        '{"count":21,"name":"alpha","owner":"ops","score":9.5,"tags":["x","y","z"]}',
    ),
    "in-btu-kw": (industrial.convert_to_kilowatts, (42000,), "12.31"),
    "in-battery-soc": (industrial.compute_remaining_charge_percent, (100, *parse_decimals("7.5 6")), "55.0"),
    "in-parts-ooc": (industrial.count_out_of_tolerance, (PARTS, *parse_decimals("25 0.08")), "6"),
    "sc-rate-const": (science.compute_rate_constant, (*parse_decimals("0.8 0.26"), 14), "0.0803"),
    "sc-moles": (science.compute_moles, parse_decimals("37.0 58.44"), "0.633"),
    "sc-ph": (science.compute_diluted_ph, (20, Decimal("0.05"), 500), "2.70"),
    "sc-half-life": (science.compute_remaining_mass, (480, *parse_decimals("5.27 15.81")), "60"),
    "of-invoice": (office.compute_invoice_total, (INVOICE, "c", 480, 10), "3051.00"),
    "of-meeting": (office.find_earliest_slot, (BUSY, 30), str(12 * 60 + 30)),
    "of-expense": (office.compute_refund, (CLAIMS, {"a": 60, "b": 200, "c": 50}), "591.20"),
    "fi-loan": (finance.compute_monthly_payment, (24000, Decimal("7.2"), 36), "743.25"),
    "fi-npv": (finance.compute_net_present_value, ([-5000, 1600, 1900, 2100, 1700], Decimal(9)), "892.99"),
    "fi-cagr": (finance.compute_growth_rate, (18500, 31200, 4), "14.0"),
    "fi-tax": (finance.compute_income_tax, (84500, [(12000, 0), (20000, 10), (38000, 22)], 32), "15000.00"),
    "fi-simple-int": (finance.compute_simple_interest, (7600, Decimal("4.8"), 30), "912.00"),
    "ma-edges": (mathematics.count_edges, (EDGES,), "9"),
    "ma-triangles": (mathematics.count_triangles, (TRIANGLES,), "5"),
    "ma-modpow": (mathematics.compute_modular_power, (7, 233, 19), "11"),
    "ma-recurrence": (mathematics.evaluate_recurrence, (2, 3, -2, 8), "6562"),
    "ma-set-int": (mathematics.format_intersection, SETS, "29,38"),
    "cy-cidr": (
        cybersecurity.count_in_network,
        (list(map(IPv4Address, HOSTS.split())), IPv4Network("10.20.0.0/22")),
        "4",
    ),
    "cy-acl": (cybersecurity.apply_firewall_rules, (RULES, "tcp", IPv4Address("10.4.1.20"), 22), "allow"),
    "cy-b64": (cybersecurity.decode_base64, ("cm90YXRlLWtleXMtcXVhcnRlcmx5",), "rotate-keys-quarterly"),
    "cy-subnet": (cybersecurity.count_usable_hosts, (26,), "62"),
    "me-srt-shift": (media.shift_timestamp, (7050, Decimal("2.35")), "00:00:09,400"),
    "me-ppm": (media.compute_channel_mean, ([[red, 0, 0] for red in REDS], 0), "143.4"),
    "me-readtime": (media.format_reading_time, (1140, 190), "6:00"),
}


@pytest.mark.parametrize(("solver", "arguments", "gold"), PUBLISHED.values(), ids=PUBLISHED)
def test_solver_returns_the_published_gold(solver, arguments, gold):
    answer = solver(*arguments)
    if isinstance(answer, Decimal):
        answer = round_unambiguous(answer, len(gold.partition(".")[2]))
    assert str(answer) == gold
