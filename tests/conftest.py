import torch
from hypothesis import HealthCheck, settings

torch.set_num_threads(1)

# The same examples on every run, and no deadline, since tests time nothing.
# `pytest --hypothesis-profile=search` looks for new ones.
common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("repeatable", derandomize=True, max_examples=25, **common)
settings.register_profile("search", max_examples=500, **common)
settings.load_profile("repeatable")

# The search for doctests would import it, and every later fit would then run on its device.
collect_ignore = ["pretend_device.py"]
