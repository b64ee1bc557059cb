"""Functions of numbers, and of IP networks."""

import ipaddress
import math
import string
from collections.abc import Callable
from fractions import Fraction

from corelet.jobspec.hcl._evaluate import Function
from corelet.jobspec.hcl._source import HclError, quote
from corelet.jobspec.hcl._values import (
    MAX_DIGITS,
    Number,
    Value,
    mismatch,
    number,
    to_int,
    to_number,
    to_string,
)

_Network = ipaddress.IPv4Network | ipaddress.IPv6Network
_DIGITS = string.digits + string.ascii_lowercase + string.ascii_uppercase


def _in_floats(compute: Callable[[float, float], float]) -> Function:
    def call(first: Number, second: Number) -> Number:
        try:
            return number(Fraction(repr(compute(float(first), float(second)))))
        except (ArithmeticError, ValueError):
            raise HclError("the result is not a finite number.") from None

    return Function(call, (to_number, to_number))


def _parseint(text: str, base: int) -> Number:
    if not 2 <= base <= len(_DIGITS):
        raise HclError(f"the base must be from 2 to {len(_DIGITS)}.")
    digits = text[1:] if text.startswith(("+", "-")) else text
    digits = digits.lower() if base <= 36 else digits
    if not 0 < len(digits) <= MAX_DIGITS or not set(digits) <= set(_DIGITS[:base]):
        raise mismatch(f"a whole number in base {base}", text)
    total = 0
    for digit in digits:
        total = total * base + _DIGITS.index(digit)
    return number(-total if text.startswith("-") else total)


def _network(value: Value) -> _Network:
    text = to_string(value)
    try:
        if text.partition("/")[2].isdigit():
            return ipaddress.ip_network(text, strict=False)
    except ValueError:
        pass
    raise mismatch('a network such as "10.0.0.0/16"', text)


def _cidrhost(network: _Network, host: int) -> str:
    if not -network.num_addresses <= host < network.num_addresses:
        raise HclError(f"{network} has no host {host}.")
    return str(network[host])


def _subnet_size(network: _Network, bits: int) -> int:
    if not 0 <= bits <= network.max_prefixlen - network.prefixlen:
        raise HclError(f"cannot add {bits} bits to the prefix of {quote(str(network))}.")
    return network.num_addresses >> bits


def _cidrsubnet(network: _Network, bits: int, position: int) -> str:
    size = _subnet_size(network, bits)
    if not 0 <= position < 2**bits:
        raise HclError(
            f"{network} has no room for subnet {position} of /{network.prefixlen + bits}."
        )
    return f"{network[position * size]}/{network.prefixlen + bits}"


def _cidrsubnets(network: _Network, *all_bits: int) -> list[str]:
    subnets, used = [], 0
    for bits in all_bits:
        size = _subnet_size(network, bits)
        position = -(-used // size)
        subnets.append(_cidrsubnet(network, bits, position))
        used = (position + 1) * size
    return subnets


FUNCTIONS = {
    "abs": Function(abs, (to_number,)),
    "ceil": Function(math.ceil, (to_number,)),
    "floor": Function(math.floor, (to_number,)),
    "log": _in_floats(lambda value, base: math.log(value) / math.log(base)),
    "max": Function(lambda *numbers: max(numbers), (to_number,), to_number),
    "min": Function(lambda *numbers: min(numbers), (to_number,), to_number),
    "parseint": Function(_parseint, (to_string, to_int)),
    "pow": _in_floats(math.pow),
    "signum": Function(lambda value: (value > 0) - (value < 0), (to_number,)),
    "cidrhost": Function(_cidrhost, (_network, to_int)),
    "cidrnetmask": Function(lambda network: str(network.netmask), (_network,)),
    "cidrsubnet": Function(_cidrsubnet, (_network, to_int, to_int)),
    "cidrsubnets": Function(_cidrsubnets, (_network,), to_int),
}
