"""C functions that call Python ones, built with LLVM so that no C compiler is needed.

A ctypes callback would print an exception and carry on. These leave it set and return the error
value that Cython checks for, so that a fault reaches the code that caused it.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

# A type is a code of Py_BuildValue. For each: its LLVM type, and for results, the conversion from
# a Python object and the value that signals an error.
_LLVM = {"O": "ptr", "i": "i32", "I": "i32", "L": "i64", "K": "i64", "f": "float"}
_RESULTS = {
    "i": (
        "%wide = call i64 @PyLong_AsLongLong(ptr %object)\n%value = trunc i64 %wide to i32",
        "-1",
    ),
    "L": ("%value = call i64 @PyLong_AsLongLong(ptr %object)", "0"),
    "f": (
        "%f64 = call double @PyFloat_AsDouble(ptr %object)\n%value = fptrunc double %f64 to float",
        "0.0",
    ),
    "O": ("%value = bitcast ptr %object to ptr\ncall void @Py_IncRef(ptr %object)", "null"),
}
_RESULTS |= {"I": (_RESULTS["i"][0], "0"), "K": _RESULTS["L"]}
_IMPORTS = {
    "PyObject_CallFunction": "ptr @{}(ptr, ptr, ...)",
    "PyLong_AsLongLong": "i64 @{}(ptr)",
    "PyFloat_AsDouble": "double @{}(ptr)",
    "Py_IncRef": "void @{}(ptr)",
    "Py_DecRef": "void @{}(ptr)",
    "PyGILState_Ensure": "i32 @{}()",
    "PyGILState_Release": "void @{}(i32)",
}


@dataclass
class Trampoline:
    function: Callable[..., Any]
    result: str
    parameters: str


def keep_forever(value: object) -> None:
    """C code holds bare pointers to these, and may use them during the interpreter's shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _definition(name: str, trampoline: Trampoline) -> str:
    arguments = [f"{_LLVM[code]} %a{i}" for i, code in enumerate(trampoline.parameters)]
    result, (conversion, failure) = _LLVM[trampoline.result], _RESULTS[trampoline.result]
    callee = f"ptr inttoptr (i64 {id(trampoline.function)} to ptr)"
    call = ", ".join([callee, f"ptr @{name}.format", *arguments])
    return f"""
        @{name}.format = constant [{len(arguments) + 3} x i8] c"({trampoline.parameters})\\00"
        define {result} @{name}({", ".join(arguments)}) {{
            %gil = call i32 @PyGILState_Ensure()
            %object = call ptr (ptr, ptr, ...) @PyObject_CallFunction({call})
            %raised = icmp eq ptr %object, null
            br i1 %raised, label %failure, label %success
        failure:
            call void @PyGILState_Release(i32 %gil)
            ret {result} {failure}
        success:
            {conversion}
            call void @Py_DecRef(ptr %object)
            call void @PyGILState_Release(i32 %gil)
            ret {result} %value
        }}"""


def build(trampolines: Sequence[Trampoline]) -> list[int]:
    """Compiles the trampolines and returns their addresses."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name in _IMPORTS:
        llvm.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    names = [f"trampoline{index}" for index in range(len(trampolines))]
    source = [f"declare {prototype.format(name)}" for name, prototype in _IMPORTS.items()]
    source += map(_definition, names, trampolines)
    target = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("\n".join(source)), target)
    engine.finalize_object()
    keep_forever((engine, [trampoline.function for trampoline in trampolines]))
    return [engine.get_function_address(name) for name in names]
