"""Eight simulated CPU devices, XLA's warnings, and a seeded Hypothesis profile."""

import os

from hypothesis import HealthCheck, settings

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Some tests need XLA's warnings and others need silence, so logging is as JAX has it by default.
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "1"
os.environ.pop("JAX_LOGGING_LEVEL", None)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
