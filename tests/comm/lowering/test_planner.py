from onemesh.collectives.calibration.file import Calibration
from onemesh.collectives.cost.network import Costs
from onemesh.comm.address import Address
from onemesh.comm.lowering.planner import Planner
from onemesh.comm.settings import Settings


def test_a_pair_on_one_host_runs_what_its_calibration_picks():
    pair = [Address("host", None, "machine", name) for name in "ab"]
    planner = Planner(0, pair, Settings(calibration=Calibration(Costs(direct_bandwidth=1e8))))
    assert [planner.schedule("all_reduce", size).algorithm for size in (8, 16 << 20)] == ["direct", "ring"]
