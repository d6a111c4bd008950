import pytest

from conformance.check import check
from conformance.models import MODELS


@pytest.mark.parametrize("name", MODELS)
def test_training_gives_the_losses_and_weights_that_fluid_gave(name, place):
    check(name, place)
