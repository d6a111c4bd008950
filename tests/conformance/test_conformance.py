import pytest

from conformance.check import check
from conformance.models import MODELS, family_of


@pytest.mark.parametrize("name", MODELS)
def test_training_gives_the_losses_and_weights_that_fluid_gave(name, request):
    if family_of(MODELS[name]) == "layers" and name != "lenet":  # Each has dozens of kernels.
        request.getfixturevalue("interpreted")
    check(name)
