from tests.runs.conftest import *  # noqa: F403
