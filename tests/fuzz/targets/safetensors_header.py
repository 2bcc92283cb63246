"""A safetensors file. It is refused by name, or each of its tensors can be read whole.

The input is the header, a NUL and the weights. Without a NUL it is the file itself.
"""

from slotwise.errors import InvalidInput
from slotwise.runners.models.safetensors import list_tensors
from tests.fuzz.scratch import file_of

EXAMPLES = [
    b'{"w":{"dtype":"BF16","shape":[2,2],"data_offsets":[0,8]},"__metadata__":{"format":"pt"}}\0' + bytes(8),
    b'{"a":{"dtype":"F32","shape":[1],"data_offsets":[0,4]},'
    b'"b":{"dtype":"F16","shape":[1,1,1],"data_offsets":[4,6]}}\0' + bytes(6),
]


def check(data):
    header, divided, weights = data.partition(b"\0")
    with file_of(len(header).to_bytes(8, "little") + header + weights if divided else data) as path:
        try:
            tensors = list_tensors(path)
        except InvalidInput as refusal:
            assert path.name in refusal.message
            return
        for tensor in tensors.values():
            values = tensor.read(0, tensor.shape[0])
            assert values.shape == tensor.shape and 0 < values.size <= len(weights)
