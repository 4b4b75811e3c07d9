"""Cybersecurity: networks, firewalls, encodings and login logs."""

import base64
from collections import Counter
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

from envs.quant_desk.families.family import INT_GRADER, STRING_GRADER, AmbiguousInstanceError, Domain, Problem
from envs.quant_desk.families.formatting import format_lines, format_time
from envs.quant_desk.families.seeded_random import SeededRandom

domain = Domain("cybersecurity")

ACTIONS = ["allow", "deny"]
PROTOCOLS, PORTS = ("tcp", "udp"), (22, 25, 53, 80, 123, 443, 3306, 8080)
VERBS = ("audit", "block", "check", "clear", "guard", "lock", "patch", "renew", "reset", "scan", "seal", "trace")
NOUNS = ("badges", "certs", "disks", "hosts", "logs", "nodes", "ports", "roles", "routes", "tokens", "users", "vaults")
ADVERBS = ("daily", "early", "first", "hourly", "monthly", "nightly", "often", "today", "twice", "weekly")
SERVICES = ("admin", "backup", "build", "cron", "deploy", "git", "guest", "mail", "nginx", "redis", "root", "test")
ACCOUNTS = tuple(service + suffix for service in SERVICES for suffix in ("", "-dev", "-ops"))


class FirewallRule(NamedTuple):
    """A firewall rule. A field of None matches any value."""

    action: str
    protocol: str | None = None
    source: IPv4Network | None = None
    port: int | None = None


def count_in_network(addresses: Iterable[IPv4Address], network: IPv4Network) -> int:
    return sum(address in network for address in addresses)


def apply_firewall_rules(rules: Iterable[FirewallRule], protocol: str, source: IPv4Address, port: int) -> str:
    return next(
        rule.action
        for rule in rules
        if rule.protocol in (None, protocol)
        and rule.port in (None, port)
        and (not rule.source or source in rule.source)
    )


def decode_base64(encoded: str) -> str:
    return base64.b64decode(encoded).decode()


def find_most_failed_account(logins: Iterable[tuple[str, bool]]) -> str:
    """Return the account with the most failures in `logins`, which are (account, failed) pairs."""
    (account, max_failures), *runner_up = Counter(account for account, failed in logins if failed).most_common(2)
    if runner_up and runner_up[0][1] == max_failures:
        raise AmbiguousInstanceError
    return account


def count_usable_hosts(prefix: int) -> int:
    return (1 << (32 - prefix)) - 2


def _draw_host(rng: SeededRandom, network_address: int = 10 << 24, prefix: int = 8) -> int:
    """Return an address in `network_address`/`prefix` that is no subnet's network or broadcast address."""
    size = 1 << (32 - prefix)
    return network_address // size * size + rng.draw_int(0, size - 1, 4) + rng.draw_int(1, 2)


def _draw_neighbour_address(rng: SeededRandom, address: int, prefix: int) -> int:
    """Return the address with the host bits of `address` in a nearby network of the same `prefix` length."""
    return address ^ (rng.draw_int(1, 7) << (32 - prefix))


@domain.register_family("cy-cidr", "easy", INT_GRADER)
def _generate_cidr_problem(rng: SeededRandom) -> Problem:
    base, prefix = _draw_host(rng), rng.draw_int(18, 27)
    network = IPv4Network((base, prefix), strict=False)
    addresses = [
        IPv4Address(_draw_host(rng, base if is_inside else _draw_neighbour_address(rng, base, prefix), prefix))
        for is_inside in rng.draw_flags(10)
    ]
    question = f"A scan found these hosts:{format_lines(addresses)}Count those that belong to {network}."
    return question, count_in_network(addresses, network)


@domain.register_family("cy-acl", "medium", {"type": "choice", "options": ACTIONS})
def _generate_acl_problem(rng: SeededRandom) -> Problem:
    protocol, source, port = rng.draw_item(PROTOCOLS), _draw_host(rng), rng.draw_item(PORTS)

    def draw_rule() -> FirewallRule:
        prefix = rng.draw_item((12, 16, 24))
        address = source if rng.draw_bool(0.6) else _draw_neighbour_address(rng, source, prefix)
        return FirewallRule(
            rng.draw_item(ACTIONS),
            rng.draw_item((None, protocol, *PROTOCOLS)),
            IPv4Network((address, prefix), strict=False),
            rng.draw_item((None, port, rng.draw_item(PORTS))),
        )

    # Every action is drawn uniformly, including the default rule's, so the golds are balanced.
    rules = [*(draw_rule() for _ in range(4)), FirewallRule(rng.draw_item(ACTIONS))]
    table = format_lines(" ".join(str(field or "any") for field in rule) for rule in rules)
    question = (
        f"The first of these rules (action, protocol, source, port) that fits a packet decides its fate:{table}"
        f"A {protocol} packet comes from {IPv4Address(source)} for port {port}. Which action applies, allow or deny?"
    )
    return question, apply_firewall_rules(rules, protocol, IPv4Address(source), port)


@domain.register_family("cy-b64", "easy", STRING_GRADER)
def _generate_base64_problem(rng: SeededRandom) -> Problem:
    phrase = f"{rng.draw_item(VERBS)}-{rng.draw_item(NOUNS)}-{rng.draw_item(ADVERBS)}-{rng.draw_int(1, 999)}"
    encoded = base64.b64encode(phrase.encode()).decode()
    return f"A script hides a phrase in base64:\n{encoded}\nWhat is the phrase?", decode_base64(encoded)


@domain.register_family("cy-bruteforce", "medium", STRING_GRADER)
def _generate_brute_force_problem(rng: SeededRandom) -> Problem:
    accounts = rng.draw_sample(ACCOUNTS, 4)
    logins = [(rng.draw_item(accounts), index >= 4) for index in rng.draw_sample(range(18), 18)]
    times = sorted(rng.draw_int(0, 1439) for _ in logins)
    log = format_lines(
        f"{format_time(time)} login {'failed' if failed else 'accepted'} for {account} "
        f"from 203.0.113.{rng.draw_int(1, 254)}"
        for time, (account, failed) in zip(times, logins, strict=True)
    )
    return f"One day of SSH logins:{log}Which account has the most failures?", find_most_failed_account(logins)


@domain.register_family("cy-subnet", "easy", INT_GRADER)
def _generate_subnet_problem(rng: SeededRandom) -> Problem:
    address, prefix = IPv4Address(_draw_host(rng)), rng.draw_int(14, 30)
    question = (
        f"A server has the address {address}/{prefix}. "
        "Leaving out the network and broadcast addresses, how many hosts fit in its subnet?"
    )
    return question, count_usable_hosts(prefix)
