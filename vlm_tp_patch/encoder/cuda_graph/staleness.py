"""Notices what makes the CUDA graphs of an engine's encoder stale."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from ..overrides import is_our_override
from ..validate.guard import ModuleGuard
from ..validate.user_hooks import all_hook_tables, foreign_hooks
from .graph import AddressGuard


class StalenessCheck:
    """Covers `roots`, which are towers, projectors or lists of blocks, and the tensors that their graphs read.

    A root's children are compared in full if a graph reads their weights. The others run outside the graphs, and may
    keep caches, such as a table of positions. So may a root, whose forward we also override in some calls only.
    """

    def __init__(self, roots: Sequence[nn.Module], reads: Sequence[AddressGuard]) -> None:
        read = {id(tensor) for guard in reads for tensor in guard.tensors}
        children = [child for root in roots for child in root.children()]
        captured = nn.ModuleList(child for child in children if not read.isdisjoint(map(id, child.parameters())))
        self._roots, self._hook_tables = roots, all_hook_tables(nn.ModuleList(roots))
        self._addresses = AddressGuard([*(x for guard in reads for x in guard.tensors), *captured.parameters()])
        self._guards = [ModuleGuard(captured), *(ModuleGuard(root, parts=()) for root in roots)]
        self._guards[0].snapshot()
        self._members = self._identify_members()

    def has_hooks(self) -> bool:
        return bool(foreign_hooks(self._hook_tables))

    def has_changed(self) -> bool:
        if self._addresses.has_moved() or self._identify_members() != self._members:
            return True
        return any(guard.has_changed() for guard in self._guards)

    def _identify_members(self) -> list[int]:
        """Return the identities of the roots' children and parameters, and of any forward that is a user's."""
        members = [member for root in self._roots for member in (*root._modules.values(), *root._parameters.values())]
        for root in self._roots:
            forward = vars(root).get("forward")
            while forward is not None and is_our_override(forward):
                forward = getattr(forward, "__wrapped__", None)
            members.append(None if getattr(forward, "__func__", None) is type(root).forward else forward)
        return list(map(id, members))
