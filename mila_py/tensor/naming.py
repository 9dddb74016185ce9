"""Types and sizes as messages and tables show them."""


def type_name(value: object) -> str:
    """With its package, since other libraries have a "Tensor" or a "Parameter" too."""
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    return kind.__name__ if package in ("builtins", "mila_py") else f"{package}.{kind.__name__}"


def size_text(nbytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} bytes"
