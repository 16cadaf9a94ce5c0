"""The confirmed faults, by name. Of two that match a case, one that names an exception has it, or else the first."""

FAULTS = {}


def fault(pattern, stack="verl", raises=""):
    """`pattern` is for the ids of its cases, and `raises` for their reasons."""

    def register(function):
        function.pattern, function.stack, function.raises = pattern, stack, raises
        return FAULTS.setdefault(function.__name__, function)

    return register
