"""How a model that cannot be read is reported."""

from pydantic import ValidationError


class ModelError(ValueError):
    """A model's files are missing or malformed, or describe a layer that we cannot express."""


def one_line(error: ValidationError) -> str:
    """Each problem with the key that has it."""
    problems = []
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            message = f"{key} is missing"
        elif key:
            message = f"{key} is {problem['input']!r:.60}: {message}"
        problems.append(message)
    return "; ".join(problems)
