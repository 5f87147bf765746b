"""The collectives of a compiled or lowered program, read from its HLO text."""

import math
import re
from typing import NamedTuple

import numpy as np

_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
_INSTRUCTION = re.compile(rf"= (?P<result>.*?) (?P<kind>{_KINDS})(?:-start)?\((?P<rest>.*)")
_ARRAY = re.compile(r"\b[a-z]+(?P<bits>\d+)\[(?P<shape>[\d,]*)\]")


class Collective(NamedTuple):
    """One array that devices exchange. XLA may send several of them in one operation."""

    kind: str
    shape: tuple[int, ...]
    bytes: int
    group: tuple[int, ...]
    """The devices that exchange it with device 0."""


def collectives(hlo: str) -> list[Collective]:
    """Every exchanged array, once for each place in the program: one inside a loop is not counted per iteration."""
    found = []
    for instruction in _INSTRUCTION.finditer(hlo):
        for array in _ARRAY.finditer(instruction["result"]):
            shape = tuple(int(n) for n in array["shape"].split(",") if n)
            size = math.prod(shape) * int(array["bits"]) // 8
            found.append(Collective(instruction["kind"], shape, size, _first_group(instruction["rest"])))
    return found


def _first_group(attributes: str) -> tuple[int, ...]:
    """XLA writes the groups as lists of devices, or as a mesh and the axes that they span."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return tuple(map(int, listed[1].split(",")))
    if named := re.search(r"replica_groups=mesh\[(.*?)\] \{(.*?)\}", attributes):
        sizes = {name: int(size) for name, size in re.findall(r"('\w+')=(\d+)", named[1])}
        devices = np.arange(math.prod(sizes.values())).reshape(list(sizes.values()))
        return tuple(devices[tuple(slice(None) if name in named[2] else 0 for name in sizes)].ravel().tolist())
    raise RuntimeError(f"cannot read which devices take part in a collective: {attributes[:200]}")
