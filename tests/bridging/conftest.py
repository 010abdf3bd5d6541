import pytest
import torch

torch.manual_seed(0)  # for the layers that are made while the tests are collected


@pytest.fixture(autouse=True)
def seeded():
    """A test's random weights do not depend on which tests ran before it."""
    torch.manual_seed(0)
