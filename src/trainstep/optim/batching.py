"""Dividing a group's tensors into as few calls of a rule, or of its kernel, as will serve."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from trainstep.kernels.choosing import resolve, wants_a_kernel
from trainstep.kernels.layout import Operands

T = TypeVar("T")


class Call(NamedTuple):
    function: Callable[..., Any]
    members: Sequence[int]  # places in the group's list of tensors with a gradient

    def pick(self, items: list[T]) -> list[T]:
        return items if len(items) == len(self.members) else [items[i] for i in self.members]


def places_of(keys: list[T]) -> dict[T, Sequence[int]]:
    """Where each distinct key occurs."""
    if keys.count(keys[0]) == len(keys):
        return {keys[0]: range(len(keys))}
    places: dict[T, Any] = {}
    for place, key in enumerate(keys):
        places.setdefault(key, []).append(place)
    return places


def plan_calls(rule: Callable[..., Any], backend: str, operands: Operands) -> list[Call]:
    """One call for each device and dtype, and one more for any tensors that the kernel refuses."""

    def chosen_for(members: Sequence[int]) -> Callable[..., Any]:
        some = operands.among(members)
        return resolve(rule, backend, some.tensors(), some.obstacle)

    calls = []
    for members in places_of([(w.device, w.dtype) for w in operands.weights]).values():
        function = chosen_for(members)
        if function is rule and len(members) > 1 and wants_a_kernel(backend):
            alone = places_of([chosen_for([member]) for member in members])
            calls += [Call(each, [members[i] for i in places]) for each, places in alone.items()]
        else:
            calls.append(Call(function, members))
    return calls
