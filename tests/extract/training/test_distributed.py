import sys

import pytest

REFUSED = """
from tbrnet.extract.training.distributed import join_group

def refuse():
    raise tbrnet.LeakError("seen before")

try:
    with join_group("cpu") as context:
        context.broadcast(refuse)
except tbrnet.LeakError as error:
    status = 3 if str(error) == "seen before" else 4
torch.distributed.destroy_process_group()
sys.exit(status)
"""

# The worst timing of a busy machine, made certain: Gloo's threads fall behind, ask for the
# interpreter's lock before Python shuts down, and get it only afterwards.
STARVED = """
import atexit, os, pathlib, time
import torch.distributed.nn  # keeps the default group for good; DistributedDataParallel imports it
from tbrnet.extract.training.distributed import join_group

def hold_the_lock():
    end = time.time() + 0.7
    while time.time() < end:
        pass

class LetGo:
    def __del__(self, sleep=time.sleep):
        sleep(0.02)

late = LetGo()
atexit.register(hold_the_lock)
with join_group("cpu") as context:
    assert context.gather(context.rank) == [0, 1]
    cores = sorted(os.sched_getaffinity(0))
    for thread in pathlib.Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {cores[context.rank % len(cores)]})
        if "runloop" in (thread / "comm").read_text():
            os.setpriority(os.PRIO_PROCESS, int(thread.name), 19)
    sys.setswitchinterval(5)
    assert context.broadcast(lambda: 7) == 7
"""


def test_the_leaders_refusal_reaches_every_process(two_ranks):
    assert two_ranks(REFUSED) == [3, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="finds threads in /proc")
def test_a_finished_team_leaves_no_thread_to_abort_the_exit(two_ranks):
    assert two_ranks(STARVED) == [0, 0]
