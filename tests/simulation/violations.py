"""The failure of a seed. Its message begins with the name of the invariant."""


class InvariantViolation(AssertionError):
    pass


def check_invariant(condition, invariant, evidence):
    if not condition:
        raise InvariantViolation(f"{invariant}: {evidence}")
