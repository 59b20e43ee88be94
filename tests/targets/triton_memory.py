"""Checks the loads and stores of one interpreted launch for faults that would show on a GPU but not in NumPy."""

from collections import Counter, deque

import numpy as np
from numpy.lib.stride_tricks import as_strided

traffic = deque(maxlen=8)  # a Counter for each recent launch: (Storage, "loaded" or "stored") -> bytes


class KernelFault(AssertionError):
    pass


class Storage:
    """The access history of each element of one allocation."""

    def __init__(self, tensor):
        self.start, self.itemsize = tensor.untyped_storage().data_ptr(), tensor.itemsize
        self.end, self.shape = self.start + tensor.untyped_storage().nbytes(), tuple(tensor.shape)
        count = (self.end - self.start) // self.itemsize
        self.in_argument = np.zeros(count, bool)  # part of an argument, and not a gap between its rows
        self.stored_at, self.loaded_at = np.zeros(count, np.int32), np.zeros(count, np.int32)  # 0 for never

    def add_argument(self, tensor):
        as_strided(self.in_argument[tensor.storage_offset() :], tensor.shape, tensor.stride())[...] = True


class Memory:
    """A launch's allocations. A clock advances at each new program and barrier, since only these order accesses."""

    def __init__(self, tensors):
        self.storages, self.bytes = {}, Counter()
        self.now = self.program_began = 0
        for tensor in tensors:
            if tensor.numel():
                address = tensor.untyped_storage().data_ptr()
                if address not in self.storages:
                    self.storages[address] = Storage(tensor)
                self.storages[address].add_argument(tensor)
        traffic.append(self.bytes)

    def next_program(self):
        self.now = self.program_began = self.now + 1

    def barrier(self):
        self.now += 1

    def access(self, addresses, action):
        """Check and record the active lanes of a load or store."""
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        storage = next((s for s in self.storages.values() if s.start <= low and high < s.end), None)
        if storage is None:
            raise KernelFault(f"{action} out of bounds")
        index = (addresses - np.uint64(storage.start)).astype(np.int64) // storage.itemsize
        if not storage.in_argument[index].all():
            raise KernelFault(f"{action} out of bounds, between the elements of an argument")
        stored_at = storage.stored_at[index]
        if self._by_another_program(stored_at):
            raise KernelFault(f"{action} what another program stored")
        if stored_at.max() == self.now:
            raise KernelFault(f"{action} what it had stored, with no barrier between")
        if action == "stored":
            if self._by_another_program(storage.loaded_at[index]):
                raise KernelFault("stored what another program loaded")
            storage.stored_at[index] = self.now
        else:
            earlier = storage.loaded_at[index]
            storage.loaded_at[index] = np.where(earlier, earlier, self.now)
        self.bytes[storage, action] += index.size * storage.itemsize

    def _by_another_program(self, times):
        return ((times > 0) & (times < self.program_began)).any()
