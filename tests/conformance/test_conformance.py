import pytest

from conformance.check import check
from conformance.models import MODELS, QUICK, family_of
from support.jobs import run
from support.marks import mostly_long


@pytest.mark.parametrize("name", MODELS)
def test_training_gives_the_losses_and_weights_that_fluid_gave(name, interpreted):
    check(name)


@pytest.mark.parametrize("name", mostly_long(MODELS, QUICK))
def test_machine_code_gives_them_too(name):
    check(name)


@pytest.mark.long
@pytest.mark.parametrize("family", sorted(set(map(family_of, MODELS.values()))))
def test_two_trainers_and_three_servers_give_the_weights_that_fluid_gave(family, tmp_path):
    script = """
        import sys
        from conformance.check import check
        from headrace.core import executor
        from support.interpreted import backend
        from support.jobs import report

        executor.backend_for = lambda place: backend()
        report([check(name) or name for name in sys.argv[1:]])
    """
    names = [name for name, build in MODELS.items() if family_of(build) == family]
    assert run(tmp_path, script, *names, trainers=2, pservers=3).results() == [names] * 2
