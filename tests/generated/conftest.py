import pytest

pytest.register_assert_rewrite(
    *(f"tests.generated.{name}" for name in ("follower", "reviewer", "world"))
)
