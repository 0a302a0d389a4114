"""Copies a strided view for the kernels, which take contiguous tensors.

torch copies one element at a time, which in 16 bits takes nearly twice as long as memory needs.
"""

import math
from typing import Any

import torch

from kerasops.backends import base
from kerasops.backends.base import Tensor

_WORDS = {16: torch.complex128, 8: torch.int64, 4: torch.int32}


class _CopiedInWords(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, view: Tensor, word: torch.dtype) -> Tensor:
        copy = view.new_empty(view.shape)
        copy.view(word).copy_(view.view(word))
        return copy

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None


def contiguous(x: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or x.is_contiguous() or x.numel() < base.LARGE:
        return x.contiguous()
    *strides, last = x.stride()
    elements = math.gcd(x.shape[-1], x.storage_offset(), *strides) if last == 1 else 1
    width = math.gcd(elements * x.element_size(), max(_WORDS), x.data_ptr())
    if width <= x.element_size() or width not in _WORDS or x.is_neg():
        return x.contiguous()
    return _CopiedInWords.apply(x, _WORDS[width])
