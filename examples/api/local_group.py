"""One process that drives all the GPUs of its machine.

python examples/api/local_group.py
"""

import torch

import rsccl

with rsccl.LocalGroup(range(torch.cuda.device_count())) as group:
    first = torch.arange(4.0, device=group.devices[0])
    transfers = [group.transfer(first, device) for device in group.devices]
    shares = [transfer.wait().clone() for transfer in transfers]
    group.all_reduce(shares)
    for share in shares:
        assert share.tolist() == [len(shares) * value for value in range(4)]
        print(f"{share.device} holds {share.tolist()}")
