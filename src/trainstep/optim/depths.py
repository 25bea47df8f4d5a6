"""Guessing, from a model's tree of modules alone, the order in which data meets its layers."""

from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

TABLES = (nn.Embedding, nn.EmbeddingBag)
NORM_WORDS = {"final", "layer", "layernorm", "ln", "norm", "rms", "rmsnorm", "bn"}
CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Place(NamedTuple):
    layer: str
    depth: int  # 0 at the input


def within(name: str, module: str) -> bool:
    """The model itself is named "", and everything is within it."""
    return not module or f"{name}.".startswith(f"{module}.")


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def last_part(name: str) -> str:
    return name.rpartition(".")[2]


def holds(module: nn.Module, kinds: tuple[type, ...]) -> bool:
    inner = module.modules()
    return any(isinstance(m, kinds) and not isinstance(m, ParametrizationList) for m in inner)


def find_layers(module: nn.Module, opened: Collection[str], prefix: str = "") -> Iterator[str]:
    """Names of the module's own parameters, and then of its layers in order of definition."""
    yield from (prefix + name for name, _ in module.named_parameters(recurse=False))
    # An entry of a ModuleList is one layer. So is an entry of a Sequential, unless it holds a list.
    stacks: tuple[type, ...] = (nn.ModuleList, nn.Sequential)
    if isinstance(module, stacks):
        stacks = () if isinstance(module, nn.ModuleList) else (nn.ModuleList,)
    for name, child in module.named_children():
        if holds(child, stacks) or any(within(other, prefix + name) for other in opened):
            yield from find_layers(child, opened, f"{prefix}{name}.")
        else:
            yield prefix + name


def containers_indexed_by(model: nn.Module, pattern: str) -> list[str]:
    """Those whose entries a wildcard stands for: ``a.0.blocks`` for ``a.0.blocks.*``.

    A numbered ``Sequential`` is one block, so ``blocks.0.*`` does not take it apart.
    """
    parts = pattern.split(".")
    stems = [".".join(parts[:i]) for i, part in enumerate(parts) if has_wildcard(part)]
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, CONTAINERS)
        and not last_part(name).isdigit()
        and any(fnmatchcase(name, stem) and name.count(".") == stem.count(".") for stem in stems)
    ]


def has_wildcard(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


def trainable_layers(model: nn.Module, opened: Collection[str] = ()) -> dict[Tensor, str]:
    """Each trainable parameter's layer. A tied weight belongs where it was first defined."""
    layers = set(find_layers(model, opened))
    layer_of: dict[Tensor, str] = {}
    for name, parameter in model.named_parameters():
        while name and name not in layers:
            name = parent_of(name)
        if parameter.requires_grad:
            layer_of[parameter] = name
    return layer_of


def is_norm(module: nn.Module) -> bool:
    """By its class's name, since many models define their own. A wrapper like PreNorm is not."""
    return "Norm" in type(module).__name__ and not list(module.children())


def is_embedding(module: nn.Module) -> bool:
    """Whether its weights are lookup tables, with perhaps a norm."""
    owners = [inner for inner in module.modules() if list(inner.parameters(recurse=False))]
    return holds(module, TABLES) and all(isinstance(m, TABLES) or is_norm(m) for m in owners)


def neighbour_of(norm: str, order: list[str], norms: list[str], tables: list[str]) -> str:
    """The layer whose depth a norm shares. Norms are often defined far from where they run."""
    parent, words = parent_of(norm), last_part(norm).lower()
    others = [layer for layer in order if layer not in norms]
    siblings = [layer for layer in others if within(layer, parent)]

    # In a list of nothing but norms, norms.2 goes with the convs.2 of a list beside it.
    if words.isdigit() and not siblings:
        for layer in others:
            if last_part(layer) == words and parent_of(parent_of(layer)) == parent_of(parent):
                return layer

    # encoder_norm ends encoder, final_norm ends its parent, and embedding_norm follows a table.
    subject = "_".join(word for word in words.split("_") if word not in NORM_WORDS)
    named = [layer for layer in siblings if within(layer, f"{parent}.{subject}".lstrip("."))]
    if subject and named:
        return named[-1]
    if "emb" in words and set(siblings) & set(tables):
        return tables[0]
    stacked = [layer for layer in siblings if last_part(layer).isdigit()]
    if "final" in words and stacked:
        return stacked[-1]

    earlier = [layer for layer in order[: order.index(norm)] if layer in others]
    return earlier[-1] if earlier else others[0]


def depths_of(model: nn.Module, layers: Collection[str]) -> dict[str, int]:
    """Number the layers from 0 at the input. They come in order of definition, and may share."""
    if not layers:
        return {}
    modules = dict(model.named_modules(remove_duplicate=False))
    tables = [layer for layer in layers if layer in modules and is_embedding(modules[layer])]
    norms = [layer for layer in layers if layer in modules and is_norm(modules[layer])]
    if len(norms) == len(layers):  # only norms are being trained, so they are the layers
        norms = []
    # A table reads ids, so nothing trainable comes before it, wherever it was defined.
    order = tables + [layer for layer in layers if layer not in tables]
    leaders = dict.fromkeys(tables[1:], order[0])  # whose depth each of these shares
    # A bare parameter, such as a class token, enters with the first layer of its module.
    whole_layers = [layer for layer in order if layer in modules and layer not in norms]
    for layer in order:
        parent = parent_of(layer)
        beside = [other for other in whole_layers if within(other, parent)]
        if layer not in modules and beside:
            leaders[layer] = beside[0]
    leaders |= {norm: neighbour_of(norm, order, norms, tables) for norm in norms}

    depths = {layer: depth for depth, layer in enumerate(x for x in order if x not in leaders)}
    for layer, leader in leaders.items():  # each leader has its depth before its followers ask
        depths[layer] = depths[leader]
    return depths


def guessed_places(model: nn.Module, opened: Sequence[str] = ()) -> dict[Tensor, Place]:
    layer_of = trainable_layers(model, opened)
    depths = depths_of(model, dict.fromkeys(layer_of.values()))
    return {parameter: Place(layer, depths[layer]) for parameter, layer in layer_of.items()}


def listed_places(
    model: nn.Module, layers: Sequence[str], owners: dict[Tensor, str]
) -> tuple[dict[Tensor, Place], int]:
    """The places that the patterns give to the parameters that they own, and how many depths."""
    places: dict[Tensor, Place] = {}
    count = 0
    for pattern in layers:
        own = [parameter for parameter, owner in owners.items() if owner == pattern]
        if not has_wildcard(pattern):
            places |= dict.fromkeys(own, Place(pattern, count))
            count += 1
            continue
        guessed = guessed_places(model, containers_indexed_by(model, pattern))
        found = {parameter: guessed[parameter] for parameter in own if parameter.requires_grad}
        depths = sorted({place.depth for place in found.values()})
        for parameter, place in found.items():
            layer = place.layer if len(depths) > 1 else pattern
            places[parameter] = Place(layer, count + depths.index(place.depth))
        count += len(depths)
    return places, count
