"""Drives the engine's loop through its socket, a turn at a time."""

import zmq

from fastdeploy_lite.engine.loop import EngineLoop
from fastdeploy_lite.inter_communicator import messages


def take_turns(engine, sent, turns, *, overlap):
    """Yields each turn's outputs. `sent` has the message, if any, that arrives before each turn."""
    with zmq.Context() as context, context.socket(zmq.PAIR) as ours, context.socket(zmq.PAIR) as theirs:
        ours.bind("inproc://loop")
        theirs.connect("inproc://loop")
        loop = EngineLoop(engine, theirs, overlap=overlap)
        admitted = {}
        for turn in range(turns):
            if turn in sent:
                ours.send(messages.encode(sent[turn]))
            loop.turn()
            outputs = []
            while ours.poll(0):
                if isinstance(step := messages.from_engine.decode(ours.recv()), messages.Stepped):
                    admitted |= step.stats.admitted
                    assert all(output.request_id in admitted for output in step.outputs)
                    outputs += step.outputs
            yield outputs
