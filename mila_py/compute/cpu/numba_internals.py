"""All that leans on Numba's internals: read this file again for each new version of Numba.

The disk cache, the shortcuts and the compilers here only save compile time. Where Numba lacks what
they hook into, kernels compile without them.
"""

from __future__ import annotations

import functools
import importlib.util
import pickle
import sys
import threading
from abc import ABC, abstractmethod
from contextlib import nullcontext, suppress
from types import CodeType, SimpleNamespace
from typing import Any

import numba
from numba import types
from numba.core import codegen, compiler
from numba.core.typing import templates
from numba.extending import overload

_without_hook = suppress(AttributeError, ImportError, TypeError)

FEATURES: str = numba.config.CPU_FEATURES
if FEATURES is None:
    FEATURES = codegen.get_host_cpu_features()

_OPTIONS: dict[str, Any] = {
    # Division gives inf or NaN and does not raise, which would stop vectorisation.
    "error_model": "numpy",
    # Of the fast-math flags, only those under which NaN and infinity survive.
    "fastmath": {"reassoc", "contract"},
    # With no memory manager, a kernel that tries to allocate does not compile.
    "_nrt": False,
}
HELPER_OPTIONS = _OPTIONS | dict.fromkeys(
    ("forceinline", "no_cpython_wrapper", "no_cfunc_wrapper"), True
)

_ENTRY_OPTIONS: dict[str, Any] = {}
_typed_calls: dict[Any, tuple[Any, Any]] = {}


def _typed_once(resolve: Any) -> Any:
    """Numba types each call in every round of inference, and again to lower it.

    Each time, an operator tries dozens of templates, most of them for arrays.
    """

    def get_call_type(self: Any, context: Any, arguments: Any, named: Any) -> Any:
        caller = targetconfig.ConfigStack().top()  # An overload inherits its caller's options.
        options = caller.nrt, caller.error_model, frozenset(getattr(caller.fastmath, "flags", ()))
        key = self, tuple(arguments), tuple(dict(named).items()), options
        chosen = getattr(self, "_impl_keys", {})  # Where lowering finds the template that fitted.
        if key not in _typed_calls:
            if (signature := resolve(self, context, arguments, named)) is None:
                return None
            _typed_calls[key] = signature, chosen.get(signature.args)
        signature, chosen[signature.args] = _typed_calls[key]
        return signature

    return get_call_type


def _without_lifetimes(run: Any) -> Any:
    """Many passes end by finding each variable's lifetime, which few functions need."""

    def post_process(self: Any, emit_dels: bool = False, extend_lifetimes: bool = False) -> None:
        code = self.func_ir
        if emit_dels or code.is_generator or targetconfig.ConfigStack().top().enable_pyobject:
            run(self, emit_dels, extend_lifetimes)
        else:
            code.blocks = transforms.canonicalize_cfg(code.blocks)
            code.variable_lifetime = postproc.VariableLifetime(code.blocks)  # Found on first use.

    return post_process


def _overloads_as_helpers(compile_function: Any) -> Any:
    """Numba's own overloads, such as `min`, need no machine code of their own either."""

    def compile_extra(*arguments: Any, flags: Any, **named: Any) -> Any:
        if flags.no_cpython_wrapper and not (flags.nrt or flags.no_compile):
            flags.no_cfunc_wrapper, named["pipeline_class"] = True, _HelperCompiler
        return compile_function(*arguments, flags=flags, **named)

    return compile_extra


def _run_pass_untimed(manager: Any, index: int, step: Any, state: Any) -> None:
    step.analysis = manager._analysis
    step.run_pass(state)


def _variable_without_debug_info(lower: Any, name: str, kind: Any, datamodel: Any = None) -> Any:
    return cgutils.alloca_once(lower.builder, kind, name=name)


with _without_hook:
    from llvmlite.binding import ffi
    from numba.core import base, cgutils, errors, lowering, postproc, targetconfig, transforms
    from numba.core.compiler_machinery import PassManager

    def _shortcut(owner: Any, name: str, replace: Any) -> tuple[Any, str, Any, Any]:
        original = getattr(owner, name)
        shortcut = replace(original)

        def either(*arguments: Any, **named: Any) -> Any:
            is_ours = threading.get_ident() == _EntryCompiler.thread
            return (shortcut if is_ours else original)(*arguments, **named)

        return owner, name, original, either if callable(original) else shortcut

    # What is replaced in Numba while a kernel compiles. Its lock keeps most other threads out, but
    # not one that makes a stencil.
    _SHORTCUTS = [
        _shortcut(types.BaseFunction, "get_call_type", _typed_once),
        _shortcut(types.BoundFunction, "get_call_type", _typed_once),
        _shortcut(types.Dispatcher, "get_call_type", _typed_once),
        _shortcut(postproc.PostProcessor, "run", _without_lifetimes),
        _shortcut(compiler, "compile_extra", _overloads_as_helpers),
        _shortcut(base, "_has_loc", functools.cache),  # It inspects a signature for each operator.
        _shortcut(PassManager, "_runPass", lambda _: _run_pass_untimed),
        _shortcut(lowering.Lower, "alloca_lltype", lambda _: _variable_without_debug_info),
        # These give line numbers to warnings from type inference, and time each call into LLVM.
        _shortcut(errors.WarningsFixer, "catch_warnings", lambda _: lambda *_, **__: nullcontext()),
        _shortcut(ffi.lib._lock, "_cblist", lambda _: []),
    ]

    class _HelperLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
        """Keeps a helper as LLVM IR, for the launcher's entry point to inline and compile once.

        Numba would optimise it and emit its machine code, and do both again at every level of the
        calls above it. That is up to half of a kernel's compile time.
        """

        # With nothing in memory, there is no variable to set. `_EntryCompiler` sets the kernel's.
        codegen = SimpleNamespace(set_env=lambda name, environment: None)

        def _optimize_functions(self, module: Any) -> None:
            module.data_layout = self._codegen._data_layout
            for function in module.functions:
                if not function.is_declaration:
                    builder = self._codegen._pass_builder()
                    builder.getFunctionPassManager().run(function, builder)

        def _optimize_final_module(self) -> None:
            pass

        def _finalize_final_module(self) -> None:
            self._finalized = True

    class _KernelCompiler(compiler.Compiler):  # type: ignore[misc]
        """Leaves out the passes that rewrite code on arrays, free memory and annotate source."""

        def define_pipelines(self) -> Any:
            (pipeline,) = super().define_pipelines()
            with _without_hook:
                skipped = {"nopython_rewrites", "ir_legalization", "annotate_types"}
                if not any(isinstance(c, CodeType) for c in self.state.func_id.code.co_consts):
                    skipped.add("inline_closure_likes")
                pipeline.passes = [p for p in pipeline.passes if p[0].name() not in skipped]
            return [pipeline]

    class _HelperCompiler(_KernelCompiler):
        def __init__(self, typing: Any, target: Any, library: Any, *others: Any) -> None:
            super().__init__(typing, target, _HelperLibrary(target.codegen(), "helper"), *others)

    class _EntryCompiler(_KernelCompiler):
        """Compiles an entry point, and with it each helper that no earlier kernel has called."""

        thread: int | None = None  # The last to compile one.

        def compile_extra(self, function: Any) -> Any:
            _EntryCompiler.thread = threading.get_ident()
            try:
                for owner, name, _, shortcut in _SHORTCUTS:
                    setattr(owner, name, shortcut)
                result = super().compile_extra(function)
                result.library._ensure_finalized()
            finally:
                for owner, name, original, _ in _SHORTCUTS:
                    setattr(owner, name, original)
            for environment in result._find_referenced_environments():  # `print` needs these.
                result.library.codegen.set_env(environment.env_name, environment)
            return result

    HELPER_OPTIONS["pipeline_class"] = _HelperCompiler
    _ENTRY_OPTIONS["pipeline_class"] = _EntryCompiler

with _without_hook:
    import numba.core.ccallback


def _load_registries(target: Any) -> None:
    """Numba would import all of SciPy's linear algebra, only to learn whether it is installed."""
    if "numba.np.arraymath" not in sys.modules and importlib.util.find_spec("scipy"):
        from numba.np import linalg

        ensure_blas, linalg.ensure_blas = linalg.ensure_blas, lambda: None
        try:
            target.refresh()
        finally:
            linalg.ensure_blas = ensure_blas


class Cache(ABC):
    """Stands in for the cache of one Numba function. A subclass keeps the bytes."""

    @abstractmethod
    def read(self, processor: str) -> bytes | None: ...

    @abstractmethod
    def write(self, processor: str, payload: bytes) -> None: ...

    def load_overload(self, signature: Any, target: Any) -> Any:
        with _without_hook:
            from numba.core.runtime import rtsys

            rtsys.initialize(target)  # All that loaded code needs of Numba's slow `refresh`.
            if payload := self.read(repr(target.codegen().magic_tuple())):
                return compiler.CompileResult._rebuild(target, *pickle.loads(payload))
            _load_registries(target)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with _without_hook:
            from numba.core.serialize import dumps

            if not result.library.has_dynamic_globals:
                self.write(repr(result.codegen.magic_tuple()), dumps(result._reduce()))


def cache_root() -> str:
    from numba.misc.appdirs import AppDirs

    return str(numba.config.CACHE_DIR or AppDirs("mila_py", appauthor=False).user_cache_dir)


def compile_c_function(function: Any, signature: Any, cache: Cache) -> Any:
    """`numba.cfunc`, with our cache."""
    options = _OPTIONS | {"nopython": True}
    try:
        compiled = numba.core.ccallback.CFunc(
            function, (signature.args, signature.return_type), {}, options, **_ENTRY_OPTIONS
        )
    except (AttributeError, TypeError):
        return numba.cfunc(signature, **options)(function)
    compiled._cache = cache
    compiled.compile()
    return compiled


def compile_python_function(function: Any, signature: Any, cache: Cache, **options: Any) -> Any:
    """`numba.njit`, with our cache. It gives the entry point, which skips dispatch on types."""
    dispatcher = numba.njit(**_OPTIONS, **_ENTRY_OPTIONS, **options)(function)
    dispatcher._cache = cache
    _dispatchers.append(dispatcher)
    return dispatcher.compile(signature)


_dispatchers: list[Any] = []  # An entry point lives only as long as its dispatcher.


_methods: dict[tuple[type, str], Any] = {}


def overload_record_method(record: type, name: str, method: Any) -> None:
    """Make one method of a NamedTuple class callable in kernels."""

    @functools.wraps(method)  # Numba binds a call's arguments by this function's signature.
    def choose(self: Any, *arguments: Any, **named: Any) -> Any:
        return method

    # Numba's `overload_method` would claim the name on every NamedTuple, and hide their fields.
    options = {"jit_options": HELPER_OPTIONS, "strict": False}
    general = templates.make_overload_method_template(
        types.BaseNamedTuple, name, choose, "never", **options
    )

    def resolve(self: Any, owner: Any, attribute: str) -> Any:
        return general._resolve(self, owner, attribute) if owner.instance_class is record else None

    def function_type(self: Any, context: Any, owner: Any) -> Any:
        # A call is lowered by its name alone, so this also answers for other records.
        return context.resolve_value_type(_methods[owner.instance_class, name])

    _methods[record, name] = choose
    own = {"_resolve": resolve, "_get_function_type": function_type}
    templates.infer_getattr(type(general)(general.__name__, (general,), own))
    overload(choose, **options)(choose)
