"""The same random trials, on ranks that are spread over hosts."""

import pytest
from test_properties import COLLECTIVES, SEED, _wrong_trials

TRIALS = 15


@pytest.mark.parametrize("hosts", ["012", "0101", "01020"])
def test_it_matches_the_reference_across_hosts(launch, hosts):
    ranks = launch(len(hosts), env=lambda rank: {"RSCCL_HOST_ID": hosts[rank]})
    for index, collective in enumerate(COLLECTIVES):
        first = ((SEED * 10 + len(hosts)) * 100 + index) * 100_000 + 50_000
        wrong = ranks.run(_wrong_trials, collective, range(first, first + TRIALS))
        assert not any(wrong), "\n".join(line for lines in wrong for line in lines)
