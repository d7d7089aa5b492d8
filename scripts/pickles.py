"""Writes fixtures/pickles: what `torch.save` makes of views, 8-bit floats, a Lightning checkpoint and lone arrays."""

import argparse
import collections
from pathlib import Path

import numpy as np
import torch

folder = Path(__file__).parent.parent / "fixtures/pickles"
matrix = torch.arange(6.0).reshape(2, 3)
state = collections.OrderedDict(
    matrix=matrix,
    transposed=matrix.t(),
    row=matrix[1],
    repeated=matrix[0, 1:2].expand(3),
    half=torch.nn.Parameter(matrix.half()),
    steps=torch.tensor(7),
)
checkpoint = {
    "name": "zq",
    "state_dict": state,
    "callbacks": {argparse.Namespace: {"best": torch.tensor(0.5)}, (1, 2): 3, 0.5: {1, 2}, None: b"x"},
    "hyper_parameters": argparse.Namespace(rate=1e-4, large=1 << 70),
    "string_to_param": torch.nn.ParameterDict({"*": torch.ones(1, 2)}),
    "list": [torch.ones(1)],
}
checkpoint["callbacks"]["itself"] = checkpoint["callbacks"]
torch.save(checkpoint, folder / "lightning.ckpt")
torch.save(checkpoint, folder / "legacy.ckpt", _use_new_zipfile_serialization=False)
torch.save(checkpoint, folder / "protocol5.ckpt", pickle_protocol=5)

narrow = {}
for name in ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"]:
    narrow[name] = torch.arange(256, dtype=torch.uint8).view(getattr(torch, f"float8_{name}"))
    narrow[f"{name}.wide"] = narrow[name].float()
torch.save(narrow, folder / "float8.pt")
torch.save({"w": torch.eye(2).to_sparse()}, folder / "sparse.pt")

torch.save(matrix.t(), folder / "bare.pt")
torch.save(None, folder / "none.pt")
torch.save(np.linspace(-1, 1, 9, dtype=np.float32), folder / "numpy.pt")
torch.save(np.linspace(-1, 1, 9), folder / "numpy4.pt", pickle_protocol=4)
