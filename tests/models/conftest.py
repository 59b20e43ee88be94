from tests.nn.comparing import launches  # noqa: F401
