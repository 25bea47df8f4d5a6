"""The device's own random stream, which a seed does not make equal to the CPU's."""

import torch

from tests.stand_in.placement import CUDA, place_named

SEED_OFFSET = 1_000_003
CpuGenerator = torch.Generator
stream = CpuGenerator()
# By address, because an operation is given a new Python object for the same generator.
generator_places = {}


class AnyGenerator(type(CpuGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, CpuGenerator)


class Generator(CpuGenerator, metaclass=AnyGenerator):
    """A CPU generator that remembers which device it was made for."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator_places[generator._cdata] = place_named(device)
        return generator

    @property
    def device(self):
        return CUDA if generator_places[self._cdata] == "cuda" else torch.device("cpu")


def seed_stream(seed):
    stream.manual_seed((int(seed) + SEED_OFFSET) % 2**64)


def draw(operation, args, kwargs, place):
    """Run a random operation for ``place``, with that place's generator."""
    generator = kwargs.get("generator")
    if generator is not None:
        found = generator_places.get(generator._cdata, "cpu")
        if place not in (found, None):
            raise RuntimeError(
                f"Expected a '{place}' device type for generator but found '{found}'"
            )
    if generator is not None or place != "cuda":
        return operation(*args, **kwargs)
    # Not every operation takes a generator, so lend our state to the CPU's.
    cpu_state = torch.default_generator.get_state()
    torch.default_generator.set_state(stream.get_state())
    try:
        return operation(*args, **kwargs)
    finally:
        stream.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(cpu_state)
