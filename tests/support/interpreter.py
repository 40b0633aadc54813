"""Makes Triton's interpreter a fair stand-in for a GPU. It needs TRITON_INTERPRET=1."""

import inspect
from functools import cache

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


@cache
def prepare():
    InterpreterBuilder.create_dot = _dot
    _round_bf16_to_nearest()
    _check_addresses()
    _accept_loop_bounds()
    _patch_language_once()


def _as_float32(handle):
    if handle.dtype.scalar == tl.bfloat16:  # The interpreter holds these as their bits.
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return np.ascontiguousarray(handle.data, np.float32)


def _dot(_, a, b, total, *options):
    """Sums each result's terms in the same order, as a tensor core does.

    The interpreter calls BLAS, whose order depends on a result's row and column on some processors.
    """
    product = np.einsum("...mk,...kn->...mn", _as_float32(a), _as_float32(b))
    return TensorHandle(product.astype(total.data.dtype) + total.data, total.dtype.scalar)


def _round_bf16_to_nearest():
    cast = InterpreterBuilder.cast_impl

    def cast_impl(self, source, kind):
        if source.dtype.scalar == tl.bfloat16:
            return cast(self, TensorHandle(_as_float32(source), tl.float32), kind)
        if kind.scalar != tl.bfloat16:
            return cast(self, source, kind)
        values = _as_float32(source)
        bits = values.view(np.uint32)
        rounded = np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return TensorHandle(rounded.astype(np.uint16), tl.bfloat16)

    InterpreterBuilder.cast_impl = cast_impl


def _check_addresses():
    """A load or store outside every argument's memory raises, where a GPU might not notice."""
    spans = {}
    launch = GridExecutor.__call__

    def call(self, *arguments, **named):
        storages = [each.untyped_storage() for each in _tensors_in((*arguments, *named.values()))]
        ranges = sorted({(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages})
        spans["starts"], spans["ends"] = np.array(ranges, np.uint64).T
        with np.errstate(all="ignore"):  # Masked lanes may hold anything.
            return launch(self, *arguments, **named)

    def checked(access, mask_index):
        def wrapper(self, pointers, *arguments):
            mask = arguments[mask_index].data.astype(bool)  # A scalar's mask is an integer.
            used = pointers.data[np.broadcast_to(mask, pointers.data.shape)]
            if used.size:
                index = spans["starts"].searchsorted(used.min(), "right") - 1
                assert index >= 0, "an address lies before its tensor"
                assert used.max() < spans["ends"][index], "an address lies past its tensor"
            return access(self, pointers, *arguments)

        return wrapper

    GridExecutor.__call__ = call
    InterpreterBuilder.create_masked_load = checked(InterpreterBuilder.create_masked_load, 0)
    InterpreterBuilder.create_masked_store = checked(InterpreterBuilder.create_masked_store, 1)


def _tensors_in(arguments):
    for each in arguments:
        if isinstance(each, tuple):
            yield from _tensors_in(each)
        elif hasattr(each, "untyped_storage"):
            yield each


def _accept_loop_bounds():
    """The interpreter calls int() on an array of one number, which NumPy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def patch_tensor(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_tensor


def _patch_language_once():
    """The interpreter patches all of triton.language at every call, which is most of its time."""
    patch, patched = interpreter._patch_lang, set()

    def patch_language(function):
        if (module := inspect.getmodule(function)) not in patched:
            patched.add(module)
            patch(function)
        return interpreter._LangPatchScope()  # It is empty, so nothing is undone afterwards.

    interpreter._patch_lang = patch_language
    # These checks of integer overflow only ever raise in debug mode.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
