"""Puts a fake runtime under CuPy.

CuPy's Cython modules call the runtime through function pointers, which they copy at import from
capsules in `__pyx_capi__`. A capsule's name is the function's C signature.
"""

import ctypes
import sys

_C_TYPES = {
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "intptr_t": ctypes.c_ssize_t,
    "size_t": ctypes.c_size_t,
    "PyObject *": ctypes.py_object,
}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_repoint = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)


def install(fake):
    """Route every runtime and driver call that `fake` has a method for."""
    assert "cupy" not in sys.modules, "CuPy has already bound the real runtime"
    from cupy_backends.cuda.api import driver, runtime

    for module in (runtime, driver):
        for name, capsule in module.__pyx_capi__.items():
            if hasattr(fake, name):
                function = _guarded(fake, getattr(fake, name))
                _repoint(capsule, _callback(function, _capsule_name(capsule).decode()))
                setattr(module, name, function)


def _guarded(fake, method):
    def call(*arguments):
        with fake.lock:
            fake.calls[method.__name__] += 1
            try:
                fake.maybe_advance()
                return method(*arguments)
            except Exception as error:  # a ctypes callback cannot raise
                fake.faults.append(f"{method.__name__}: {error!r}")
                return 0
            finally:
                fake.note_context(method.__name__)

    return call


def _callback(function, signature):
    result, _, parameters = signature.removesuffix(")").partition("(")
    # Cython's dispatch flag and optional arguments come last, so they can be left undeclared.
    parameters = parameters.partition("int __pyx_skip_dispatch")[0].removesuffix("void")
    types = [_C_TYPES[name.strip()] for name in parameters.split(",") if name.strip()]
    callback = ctypes.PYFUNCTYPE(_C_TYPES[result.strip()], *types)(function)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # CuPy calls it until the process ends
    return ctypes.cast(callback, ctypes.c_void_p)
