"""A network that fails without a word. This test mostly waits."""

import lsqfront as lf
from stress.proxy import Proxy
from tests.servers import CYCLE, ENDLESS, TOKENS, Background, SharedServer, until
from tests.service.test_faults import worker_held


def test_each_end_gives_up_a_silent_peer_before_grpc_s_default_of_70_seconds(tmp_path):
    with (
        SharedServer(tmp_path, "--workers", 1) as server,
        worker_held(server.first),  # So the endless job uses no core.
        Proxy(int(server.address.rpartition(":")[2])) as proxy,
        lf.connect(proxy.address, token=TOKENS["first"], reconnect=0) as solver,
    ):
        call = Background(
            solver.solve, lf.NonlinearProblem(CYCLE.residual, {"a": [0] * 2000}), **ENDLESS
        )
        until(lambda: len(server.first.jobs()) == 2)
        proxy.is_mute = True
        until(lambda: not call.is_alive() and server.records(event="job ended"), seconds=50)
        assert isinstance(call.outcome(), ConnectionError)
