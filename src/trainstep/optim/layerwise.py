"""Parameter groups with their own learning rates, from name patterns or a decay by depth."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from trainstep.optim.depths import guessed_places, listed_places

Names = dict[Tensor, list[str]]  # a tied weight has several


def names_of(model: nn.Module) -> Names:
    names: Names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def matches(aliases: Sequence[str], pattern: str) -> bool:
    return any(fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*") for n in aliases)


def claim(names: Names, patterns: Sequence[str]) -> dict[Tensor, str]:
    """Give each parameter to the first pattern that matches one of its names or their modules."""
    owners: dict[Tensor, str] = {}
    for pattern in patterns:
        matched = [parameter for parameter, aliases in names.items() if matches(aliases, pattern)]
        if not matched:
            examples = ", ".join(aliases[0] for aliases in list(names.values())[:3])
            raise ValueError(f"{pattern!r} matches no parameter; names look like {examples}")
        if all(parameter in owners for parameter in matched):
            raise ValueError(f"{pattern!r} matches only parameters that earlier patterns took")
        owners = dict.fromkeys(matched, pattern) | owners
    return owners


def first_match(aliases: Sequence[str], patterns: Iterable[str]) -> str:
    """The first pattern that matches one of these names, or "" if none does."""
    return next((pattern for pattern in patterns if matches(aliases, pattern)), "")


def claim_factors(names: Names, factors: Mapping[str, float]) -> dict[Tensor, str]:
    """Like ``claim``, but a tied weight may be given the same factor under each of its names."""
    patterns: list[str] = []
    for pattern, factor in factors.items():
        matched = [aliases for aliases in names.values() if matches(aliases, pattern)]
        confirms = all(
            len(a) > 1 and factors.get(first_match(a, patterns)) == factor for a in matched
        )
        if not (matched and confirms):
            patterns.append(pattern)
    return claim(names, patterns)


def warn_of_ties(names: Names, factors: Mapping[str, float]) -> None:
    """Whoever gives a head a factor may not know that the embedding is the same tensor."""
    for parameter, aliases in names.items():
        used = factors.get(first_match(aliases, factors), 1)
        dragged = [n for n in aliases if factors.get(first_match([n], factors), 1) != used]
        if dragged and parameter.requires_grad:
            warnings.warn(
                f"the factor of {first_match(aliases, factors)!r} also reaches {dragged[0]}, "
                "which is the same tied weight: if you mean that, give every name that factor",
                stacklevel=3,
            )


def decays_by_depth(
    model: nn.Module, names: Names, depth_decay: float, layers: Sequence[str] | None
) -> dict[Tensor, tuple[str, float]]:
    """Each decayed parameter's layer, and that layer's share of the rate."""
    if isinstance(layers, str):
        raise TypeError("layers must be a list of patterns, not one string")
    if layers is None:
        places = guessed_places(model)
        count = len({place.depth for place in places.values()})
    else:
        places, count = listed_places(model, layers, claim(names, layers))
    return {p: (layer, depth_decay ** (count - 1 - depth)) for p, (layer, depth) in places.items()}


def check_number(name: str, value: Any, *, may_be_zero: bool) -> None:
    try:
        valid = bool(0 <= value < math.inf and (may_be_zero or value > 0))  # False for NaN
    except (TypeError, ValueError):
        valid = False
    if not valid:
        bound = "at least 0" if may_be_zero else "above 0"
        raise ValueError(f"{name} must be finite and {bound}, got {value!r}")


def is_bias_or_norm(model: nn.Module, name: str, parameter: Tensor) -> bool:
    owner = model.get_submodule(name.rpartition(".")[0])
    return parameter.dim() <= 1 or isinstance(owner, nn.LayerNorm | nn.RMSNorm)


def layerwise_groups(
    model: nn.Module,
    lr: float,
    factors: Mapping[str, float] | None = None,
    *,
    depth_decay: float | None = None,
    layers: Sequence[str] | None = None,
    exempt_biases_and_norms: bool = False,
) -> list[dict[str, Any]]:
    """Groups for any optimizer, holding each trainable parameter once, and no frozen one.

    A pattern is a parameter's or module's name, with ``*`` and ``?`` as in the shell. The first
    that matches wins, for a tied weight under any of its names. One that wins nothing is refused.
    A factor that reaches a tied weight by only some of its names gives a warning; to say that you
    mean it, give the same factor to all of them.

    By default, the layers for ``depth_decay`` are each entry of a ``ModuleList`` or ``Sequential``
    and each module beside one, in the order of definition. Frozen layers do not count. All
    embeddings share the lowest depth, a norm shares its neighbour's, and a bare parameter that of
    its module's first layer. The model is not run, so check the groups' names and rates.

    Args:
        model: The module whose parameters to group.
        lr: The rate where no factor applies.
        factors: Multipliers of ``lr``, by pattern.
        depth_decay: The last layer has the factor 1, and each earlier one this times the next's.
            It multiplies with ``factors``.
        layers: Patterns for ``depth_decay``, from input to output; other parameters are not
            decayed. A plain name is one depth. One with ``*`` or ``?``, such as ``"blocks.*"``,
            gives a depth to each layer that it reaches.
        exempt_biases_and_norms: Put vectors, scalars and layer norms in groups of their own, with
            ``weight_decay=0`` and, for :class:`LARS`, ``adapt=False``.

    >>> model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
    >>> [(group["name"], group["lr"]) for group in layerwise_groups(model, 0.1, depth_decay=0.5)]
    [('0', 0.05), ('2', 0.1)]
    """
    factors, names = factors or {}, names_of(model)
    check_number("lr", lr, may_be_zero=True)
    for pattern, factor in factors.items():
        check_number(f"the factor of {pattern!r}", factor, may_be_zero=True)
    decays = {}
    if depth_decay is not None:
        check_number("depth_decay", depth_decay, may_be_zero=False)
        decays = decays_by_depth(model, names, depth_decay, layers)
    elif layers is not None:
        raise ValueError("layers has no effect without depth_decay")
    pattern_of = claim_factors(names, factors)
    warn_of_ties(names, factors)

    groups: dict[tuple[str, float, str, bool], dict[str, Any]] = {}
    for parameter, (name, *_) in names.items():
        if not parameter.requires_grad:
            continue
        layer, decay = decays.get(parameter, ("", 1))
        pattern = pattern_of.get(parameter, "")
        exempt = exempt_biases_and_norms and is_bias_or_norm(model, name, parameter)
        label = ", ".join(filter(None, (layer, pattern))) or "others"
        new = {"name": label, "params": [], "lr": lr * decay * factors.get(pattern, 1)}
        if exempt:
            new |= {"name": f"{label} (exempt)", "weight_decay": 0.0, "adapt": False}
        groups.setdefault((layer, decay, pattern, exempt), new)["params"].append(parameter)
    return list(groups.values())
