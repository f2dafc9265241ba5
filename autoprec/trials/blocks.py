"""A model's repeated blocks, which are what people shard and checkpoint."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from autoprec.jobs.spread import WeightGroup


def repeated_blocks(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that stand in a list beside others of their class."""
    kinds = [type(child) for child in model.children()]
    is_a_list = isinstance(model, nn.ModuleList | nn.Sequential)
    for child in model.children():
        if (
            is_a_list
            and kinds.count(type(child)) > 1
            and next(child.parameters(), None) is not None
        ):
            yield child
        else:
            yield from repeated_blocks(child)


def weight_groups(model: nn.Module, units: Mapping[nn.Module, bool]) -> tuple[WeightGroup, ...]:
    """`units` come innermost first, each with whether it stays gathered. The rest is one more."""
    taken: set[Tensor] = set()
    groups = []
    for module, stays_gathered in (*units.items(), (model, True)):
        if weights := set(module.parameters()) - taken:
            taken |= weights
            group = WeightGroup(
                trained=sum(weight.numel() for weight in weights if weight.requires_grad),
                frozen_bytes=sum(weight.nbytes for weight in weights if not weight.requires_grad),
                stays_gathered=stays_gathered,
            )
            groups.append(group)
    return tuple(groups)
