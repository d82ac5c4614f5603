import pytest

from fastdeploy_lite.inter_communicator import messages
from fastdeploy_lite.request import Request, Sampling
from tests.gpu.c_device import CDevice
from tests.gpu.random_model import TINY, run_to_the_end, start_engine, write_random_model
from tests.support.engine_loop import take_turns


@pytest.mark.parametrize("overlap", [False, True])
def test_messages_between_forward_and_sample_change_no_reply(tmp_path, overlap):
    engine = start_engine(
        CDevice("portable"), write_random_model(tmp_path, **TINY), max_model_len=64, max_num_seqs=2
    )
    requests = [
        Request(index, [5 + index] * 20, 8, Sampling(seed=index, ignore_eos=True)) for index in range(3)
    ]
    expected = [[output.token for output in reply] for reply in run_to_the_end(engine, requests)]
    sent = {
        0: messages.Add.of(requests[:2]),
        2: messages.Abort([0]),
        3: messages.Add.of(requests[2:]),
        12: messages.Abort([]),
    }
    replies = [[], [], []]
    for outputs in take_turns(engine, sent, 13, overlap=overlap):
        for output in outputs:
            replies[output.request_id].append(output.token)
    assert replies == [expected[0][: 2 + overlap], *expected[1:]]
    assert engine.stats().free_blocks == engine.limits.blocks
