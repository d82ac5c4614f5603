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
        for turn in range(turns):
            if turn in sent:
                ours.send(messages.encode(sent[turn]))
            loop.turn()
            outputs = []
            while ours.poll(0):
                outputs += getattr(messages.from_engine.decode(ours.recv()), "outputs", [])
            yield outputs
