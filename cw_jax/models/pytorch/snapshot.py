"""Undoing what a trial run does to a module."""

from collections.abc import MutableMapping

import torch


class Snapshot:
    """A module's attributes and tensors. Values are copied only when about to be written, since weights are large."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.tables: list[tuple[MutableMapping[str, object], dict[str, object]]] = []
        self.aliases: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.names: dict[torch.UntypedStorage, str] = {}
        self.copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        for prefix, layer in module.named_modules():
            for table in (vars(layer), layer._parameters, layer._buffers, layer._modules):
                self.tables.append((table, entries := dict(table.items())))
                for name, value in entries.items():
                    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                        self.aliases.append((value, value.data))
                        self.names[value.untyped_storage()] = f"{prefix}.{name}".lstrip(".")

    def before_write(self, tensor: torch.Tensor) -> None:
        if tensor.layout != torch.strided:
            return
        storage = tensor.untyped_storage()
        if storage in self.names and storage not in self.copies:
            self.copies[storage] = storage.clone()

    def restore(self) -> list[str]:
        """Returns the names of the tensors that had been written to or replaced."""
        changed = list(self.copies)
        for storage, copy in self.copies.items():
            if len(storage) != len(copy):  # Observers resize their buffers on first use.
                storage.resize_(len(copy))
            storage.copy_(copy)
        for tensor, alias in self.aliases:
            if tensor.untyped_storage() is not alias.untyped_storage() or tensor.shape != alias.shape:
                changed.append(alias.untyped_storage())
                tensor.data = alias
        for table, entries in self.tables:
            now = dict(table.items())
            for name in now.keys() - entries.keys():
                del table[name]
            for name, value in entries.items():
                if name not in now or now[name] is not value:
                    table[name] = value
                    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                        changed.append(value.untyped_storage())
        return [self.names[storage] for storage in changed]
