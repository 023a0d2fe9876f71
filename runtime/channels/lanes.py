"""A SIMD vector of WIDTH float32 values, as a type for Numba kernels.

Numba vectorises only flat loops, and the delay-and-sum's innermost work is not one. LLVM splits this vector into
whatever registers the CPU has, so the same code runs on AVX-512, AVX2 and NEON.

Vectors take +, -, * and /, with each other and with numbers, and `abs`, `np.sqrt`, `np.rint`, `np.minimum` and
`np.maximum`, so a formula that uses only these can also be applied to arrays.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

# Numba's own annotations describe the function that types a call, and not the call.
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic
WIDTH = 16
VECTOR = ir.VectorType(ir.FloatType(), WIDTH)
FAST = ("fast",)


class Lanes(types.Type):
    """The Numba type of a vector."""


lanes = Lanes("Lanes")
register_model(Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, VECTOR))
Build = Callable[..., Any]  # It takes LLVM's builder and the operands, and returns the result.


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), VECTOR.as_pointer())


@intrinsic
def load(typing: Any, array: Any, start: Any) -> Any:
    """Return the WIDTH values from the flat index `start` of a contiguous float32 array. Bounds are not checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return lanes(array, types.intp), generate


@intrinsic
def store(typing: Any, array: Any, start: Any, values: Any) -> Any:
    """Write a vector at the flat index `start` of a contiguous float32 array. Bounds are not checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return types.none(array, types.intp, lanes), generate


@intrinsic
def filled(typing: Any, value: Any) -> Any:
    """Return a vector with the number `value` in every lane. A vector is returned as it is."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if value == lanes:
            return arguments[0]
        number = context.cast(builder, arguments[0], value, types.float32)
        first = builder.insert_element(VECTOR(ir.Undefined), number, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)([0] * WIDTH))

    return lanes(value), generate


def _llvm(name: str, result: Any = VECTOR) -> Build:
    """Return a `Build` that calls one of LLVM's own functions."""

    def build(builder: Any, *operands: Any) -> Any:
        kind = ir.FunctionType(result, [VECTOR] * len(operands))
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f32")
        return builder.call(function, operands, fastmath=FAST)

    return build


def _unary(build: Build, result: Any = lanes) -> Any:
    return intrinsic(lambda typing, a: (result(lanes), lambda _, builder, __, operands: build(builder, *operands)))


def _define_unary(function: Any, build: Build) -> None:
    apply = _unary(build)
    overload(function, inline="always")(lambda a: (lambda a: apply(a)) if a == lanes else None)


def _define_binary(function: Any, build: Build) -> None:
    apply = intrinsic(lambda typing, a, b: (lanes(lanes, lanes), lambda _, builder, __, both: build(builder, *both)))
    overload(function)(lambda a, b: (lambda a, b: apply(filled(a), filled(b))) if lanes in (a, b) else None)


smallest = _unary(_llvm("vector.reduce.fmin", ir.FloatType()), types.float32)
largest = _unary(_llvm("vector.reduce.fmax", ir.FloatType()), types.float32)
_define_unary(abs, _llvm("fabs"))
_define_unary(np.sqrt, _llvm("sqrt"))
_define_unary(np.rint, _llvm("rint"))
_define_binary(np.minimum, _llvm("minnum"))
_define_binary(np.maximum, _llvm("maxnum"))
_define_binary(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=("contract",)))
_define_binary(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=("contract",)))
_define_binary(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=("contract",)))
_define_binary(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
