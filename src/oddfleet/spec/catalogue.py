"""Common devices and links by name, for fleets that are described and not measured."""

import re
from typing import NamedTuple

_PRODUCTS = 0.7  # Of a data sheet's FLOP/s: about what a large matrix product reaches.
_COPIES = 0.8  # Of its memory bandwidth.
_NOISE = re.compile(r"nvidia|geforce|tesla|[rg]tx|amd|gpu|sxm\d?|hbm\de?")
_VARIANT = re.compile(r"\d+gb|pcie|nvl")


class Card(NamedTuple):
    """The maker's peaks. The 16-bit one is without sparsity, and with sums in float32."""

    name: str
    gigabytes: float
    teraflops: float
    half_teraflops: float
    gigabytes_per_second: float
    has_bf16: bool = True

    def reached(self) -> tuple[float, float, float]:
        """FLOP/s in float32 and in 16 bits, and bytes a second, as a probe would find them."""
        flops = _PRODUCTS * 1e12
        return flops * self.teraflops, flops * self.half_teraflops, _COPIES * 1e9 * self.gigabytes_per_second


class Wire(NamedTuple):
    """What a link delivers in one direction."""

    bytes_per_second: float
    latency_seconds: float


CPU = Card("CPU", 16, 0.3, 0.3, 40)
"""A laptop's, with all its cores."""

CARDS = (  # Of a family's variants, the first is the default.
    Card("GTX 1080 Ti", 11, 11.3, 11.3, 484, False),
    Card("RTX 2080 Ti", 11, 13.4, 53.8, 616, False),
    Card("RTX 3060", 12, 12.7, 25.5, 360),
    Card("RTX 3060 Ti", 8, 16.2, 32.4, 448),
    Card("RTX 3070", 8, 20.3, 40.6, 448),
    Card("RTX 3080", 10, 29.8, 59.5, 760),
    Card("RTX 3080 Ti", 12, 34.1, 68.2, 912),
    Card("RTX 3090", 24, 35.6, 71, 936),
    Card("RTX 3090 Ti", 24, 40, 80, 1008),
    Card("RTX 4060", 8, 15.1, 30.2, 272),
    Card("RTX 4060 Ti", 8, 22.1, 44.1, 288),
    Card("RTX 4070", 12, 29.1, 58.3, 504),
    Card("RTX 4070 Super", 12, 35.5, 71, 504),
    Card("RTX 4070 Ti", 12, 40.1, 80.2, 504),
    Card("RTX 4070 Ti Super", 16, 44.1, 88.2, 672),
    Card("RTX 4080", 16, 48.7, 97.5, 717),
    Card("RTX 4080 Super", 16, 52.2, 104.4, 736),
    Card("RTX 4090", 24, 82.6, 165.2, 1008),
    Card("RTX 5060 Ti", 16, 23.7, 47.4, 448),
    Card("RTX 5070", 12, 30.9, 61.7, 672),
    Card("RTX 5070 Ti", 16, 43.9, 87.9, 896),
    Card("RTX 5080", 16, 56.3, 112.6, 960),
    Card("RTX 5090", 32, 104.8, 209.5, 1792),
    Card("RTX A4000", 16, 19.2, 76.7, 448),
    Card("RTX A5000", 24, 27.8, 111.1, 768),
    Card("RTX A6000", 48, 38.7, 154.8, 768),
    Card("RTX 6000 Ada", 48, 91.1, 364, 960),
    Card("P100", 16, 9.3, 18.7, 732, False),
    Card("T4", 16, 8.1, 65, 320, False),
    Card("V100 16GB", 16, 15.7, 125, 900, False),
    Card("V100 32GB", 32, 15.7, 125, 900, False),
    Card("A10", 24, 31.2, 125, 600),
    Card("A10G", 24, 31.2, 70, 600),
    Card("A30", 24, 10.3, 165, 933),
    Card("A40", 48, 37.4, 149.7, 696),
    Card("A100 80GB", 80, 19.5, 312, 2039),
    Card("A100 40GB", 40, 19.5, 312, 1555),
    Card("L4", 24, 30.3, 121, 300),
    Card("L40", 48, 90.5, 181, 864),
    Card("L40S", 48, 91.6, 362, 864),
    Card("H100", 80, 67, 989, 3350),
    Card("H100 PCIe", 80, 51, 756, 2000),
    Card("H100 NVL", 94, 60, 835, 3900),
    Card("H200", 141, 67, 989, 4800),
    Card("B200", 180, 75, 2250, 7700),
    Card("MI300X", 192, 163.4, 1307, 5300),
    CPU,
)

WIRES = {
    "nvlink": Wire(200e9, 10e-6),
    "nvlink4": Wire(360e9, 10e-6),
    "nvlink-bridge": Wire(45e9, 10e-6),
    "pcie3": Wire(12e9, 20e-6),
    "pcie4": Wire(24e9, 20e-6),
    "pcie5": Wire(48e9, 20e-6),
    "loopback": Wire(1.5e9, 100e-6),
    "infiniband": Wire(23e9, 20e-6),
    "thunderbolt": Wire(2e9, 100e-6),
    "ethernet": Wire(1e9 / 8, 200e-6),
    "wifi": Wire(200e6 / 8, 3e-3),
    "internet": Wire(100e6 / 8, 20e-3),
}


def find_card(name: str) -> Card | None:
    """By any usual spelling, the driver's among them: `4090`, `a100-40gb`, `NVIDIA A100-SXM4-40GB`."""
    variant = {word for word in _words(name) if _VARIANT.fullmatch(word)}
    relatives = [card for card in CARDS if family(card.name) == family(name)]
    if not relatives:
        return None
    card = max(relatives, key=lambda card: len(variant.intersection(_words(card.name))))
    size = min((int(word[:-2]) for word in variant if word.endswith("gb")), default=0)
    if size and size != card.gigabytes:
        return card._replace(name=f"{re.sub(r' [0-9]+GB', '', card.name)} {size}GB", gigabytes=size)
    return card


def find_wire(name: str) -> Wire | None:
    def plain(text: str) -> str:
        return re.sub(r"\.0|gen|x16|[\s_-]", "", text.lower())

    return next((wire for known, wire in WIRES.items() if plain(known) == plain(name)), None)


def family(name: str) -> tuple[str, ...]:
    """What is left of a name without the maker, the memory and the socket."""
    return tuple(word for word in _words(name) if not _VARIANT.fullmatch(word))


def _words(name: str) -> list[str]:
    text = re.sub(r"(?<![a-z\d])(\d+)\s*gi?b?\b", r"\1gb", name.lower().replace("_", " "))
    text = re.sub(r"([rg]tx|ti|super|ada|pcie)", r" \1 ", text.replace("instinct", "").replace("generation", ""))
    return [word for word in re.findall(r"[a-z\d]+", text) if not _NOISE.fullmatch(word)]
