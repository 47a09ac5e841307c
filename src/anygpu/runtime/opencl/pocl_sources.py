"""Rewrites a program's source so that PoCL compiles it sooner. What its kernels compute stays the same."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from itertools import product

#: The include guard of Clang's header of all built-in functions.
WITHOUT_HEADER = " -D_OPENCL_H_"

_KERNEL = re.compile(
    r"^(?P<head>__kernel __attribute__\(\(reqd_work_group_size\((?P<group_size>\d+), 1, 1\)\)\))\n"
    r"void (?P<name>\w+)\((?P<buffers>.*), const (?P<struct>\w+) given\) \{\n(?P<body>(?:  .*\n)*)\}$",
    re.MULTILINE,
)
_LOCAL_ARRAY = re.compile(r"^  __local (\w+) (\w+)\[.*\n", re.MULTILINE)
_CALL = re.compile(r"\b(\w+)\(")

_WIDTHS = "", "2", "3", "4", "8", "16"
_FLOATS = "float", "double"
_SIGNED = {"char": "char", "short": "short", "int": "int", "long": "long", "float": "int", "double": "long"}
_INTEGERS = tuple(sign + name for name in ("char", "short", "int", "long") for sign in ("", "u"))
_NUMBERS = *_INTEGERS, *_FLOATS
_CONSTANT = "__attribute__((const)) "

#: Functions' names, the types that they take, and their forms. `T` is such a type and `V` a vector of it, or itself.
#: `I` and `U` are like `V`, but of signed and unsigned integers.
_GENERIC = (
    ("exp exp2 exp10 expm1 log log2 log10 log1p sqrt rsqrt cbrt erf erfc tgamma", _FLOATS, "V (V)"),
    ("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sinpi cospi tanpi", _FLOATS, "V (V)"),
    ("fabs sign floor ceil trunc round rint lgamma", _FLOATS, "V (V)"),
    ("pow atan2 hypot fmod remainder copysign nextafter", _FLOATS, "V (V, V)"),
    ("fmin fmax", _FLOATS, "V (V, V); V (V, T)"),
    ("fma mad", _FLOATS, "V (V, V, V)"),
    ("abs", _INTEGERS, "U (V)"),
    ("clz popcount", _INTEGERS, "V (V)"),
    ("mul_hi rotate add_sat sub_sat", _INTEGERS, "V (V, V)"),
    ("any all", ("char", "short", "int", "long"), "int (V)"),
    ("min max", _NUMBERS, "V (V, V); V (V, T)"),
    ("clamp", _NUMBERS, "V (V, V, V); V (V, T, T)"),
    ("bitselect", _NUMBERS, "V (V, V, V)"),
    ("select", _NUMBERS, "V (V, V, I); V (V, V, U)"),
)
_FORMS = {name: (types, forms.split("; ")) for names, types, forms in _GENERIC for name in names.split()}
_ATOMIC_OPERANDS = {"inc": 0, "cmpxchg": 2} | dict.fromkeys(("add", "xchg", "min", "max", "and", "or", "xor"), 1)


def with_bodies_apart(source: str, *, hastily: bool) -> str:
    """Moves the bodies of kernels into functions, since PoCL before 7 optimises up to three copies of each kernel.

    A workgroup of several work-items then loses the vectorisation across them, so that is done only `hastily`. If it
    has a barrier, PoCL inlines the body again, and only `optnone` keeps it from the copies. Clang has optimised the
    body by then. Such a kernel compiles in a fifth of the time.
    """

    def rewritten(kernel: re.Match[str]) -> str:
        head, group_size, name, buffers, struct, body = kernel.groups()
        if group_size != "1" and not hastily:
            return kernel[0]
        arrays = list(_LOCAL_ARRAY.finditer(body))
        parameters = [buffers, f"const {struct} *restrict given", "size_t group", "size_t item"]
        parameters += [f"__local {array[1]} *{array[2]}" for array in arrays]
        arguments = [*re.findall(r"\*(\w+)", buffers), "&given", "get_group_id(0)", "get_local_id(0)"]
        arguments += [array[2] for array in arrays]
        body = _LOCAL_ARRAY.sub("", body).replace(" given.", " given->")
        body = body.replace("get_group_id(0)", "group").replace("get_local_id(0)", "item")
        # Not static: Clang would name the local arrays in it, and PoCL gives a workgroup its own only in a kernel.
        return (
            f"__attribute__((noinline)) void {name}_body({', '.join(parameters)}) {{\n{body}}}\n"
            f"{head}{' __attribute__((optnone))' * hastily}\nvoid {name}({buffers}, const {struct} given) {{\n"
            f"{''.join(array[0] for array in arrays)}  {name}_body({', '.join(arguments)});\n}}"
        )

    return _KERNEL.sub(rewritten, source)


def with_declarations(source: str) -> str:
    """Declares the common built-in functions that it calls. Reading the header takes longer than a small kernel."""
    return "".join(map(declarations, dict.fromkeys(_CALL.findall(source)))) + "\n" + source


@functools.lru_cache(1024)
def declarations(name: str) -> str:
    """Of every overload that the printed code can choose. Nothing for a rare function, or any other name."""
    forms = (form.partition(" (") for form in dict.fromkeys(_overloads(name)))
    return "".join(f"__attribute__((overloadable)) {result} {name}({operands};" for result, _, operands in forms)


def _overloads(name: str) -> Iterator[str]:
    if name in _FORMS:
        types, forms = _FORMS[name]
        for element, width, form in product(types, _WIDTHS, forms):
            signed = _SIGNED[element.removeprefix("u")] + width
            letters = {"T": element, "V": element + width, "I": signed, "U": f"u{signed}"}
            yield _CONSTANT + form.translate(str.maketrans(letters))
    elif match := re.fullmatch(rf"convert_({'|'.join(_NUMBERS)})(\d*)(_sat|_rte|_rtz)?", name):
        yield from (f"{_CONSTANT}{match[1]}{match[2]} ({element}{match[2]})" for element in _NUMBERS)
    elif match := re.fullmatch(r"vload_half(\d*)", name):
        yield f"__attribute__((pure)) float{match[1]} (size_t, const __private half *)"
    elif match := re.fullmatch(r"vstore_half(\d*)_rte", name):
        yield from (f"void ({element}{match[1]}, size_t, __private half *)" for element in _FLOATS)
    elif match := re.fullmatch(f"atom(ic)?_({'|'.join(_ATOMIC_OPERANDS)})", name):
        for sign, space in product(("", "u"), ("global", "local")):
            word = sign + ("int" if match[1] else "long")
            yield f"{word} (volatile __{space} {word} *{f', {word}' * _ATOMIC_OPERANDS[match[2]]})"
    elif name in ("get_group_id", "get_local_id"):
        yield f"{_CONSTANT}size_t (uint)"
    elif name in ("barrier", "mem_fence"):
        yield "__attribute__((convergent)) " * (name == "barrier") + "void (cl_mem_fence_flags)"
