"""Triton's interpreter spends most of its time on bookkeeping that gives the same answer every time."""

import dataclasses
import functools

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def _patch_the_language_once_a_launch():
    """It does so on every call of one kernel function by another."""
    patched, launch = set(), interpreter.GridExecutor.__call__

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def call(self, *args, **kwargs):
        if (is_tritons := self.fn.__module__.startswith("triton.")) not in patched:  # they import it by another name
            patched.add(is_tritons)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **kwargs)

    interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = launch_afresh, call


def _keep_types():
    make_block_type, make_tensor, numpy_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    block_types, shapes, numpy_dtypes = {}, {}, {}

    def block_type(self, element_ty, shape):
        key = (str(element_ty), *map(int, shape))
        if key not in block_types:
            make_block_type(self, element_ty, shape)
            block_types[key] = vars(self)
        vars(self).update(block_types[key])

    def tensor(self, handle, type):
        key = type.name if type.is_block() else None
        if key not in shapes:
            make_tensor(self, handle, type)
            shapes[key] = self.shape, self.numel
        self.handle, self.type, self.dtype, (self.shape, self.numel) = handle, type, type.scalar, shapes[key]

    def get_numpy_dtype(dtype):
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = numpy_dtype(dtype)
        return numpy_dtypes[dtype.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block_type, tensor, get_numpy_dtype


def _widen_bfloat16_by_a_shift(convert, values, source, target, rounding):
    if source == tl.bfloat16 and target == tl.float32:
        return values.astype(np.uint32) << 16
    return convert(values, source, target, rounding)


def quicken():
    _patch_the_language_once_a_launch()
    _keep_types()
    interpreter._convert_float = functools.partial(_widen_bfloat16_by_a_shift, interpreter._convert_float)
    # It works out whether each integer operation overflows, and without `debug` it ignores the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
