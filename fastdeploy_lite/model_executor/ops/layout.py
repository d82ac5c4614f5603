"""The records that Python and the kernels exchange, as NumPy's types. layout.h defines and explains them."""

from typing import Any

import numpy as np

from fastdeploy_lite.layout_header import CONSTANTS, STRUCTS

NO_TOKEN = CONSTANTS["kNoToken"]
NO_MASK, SETTLED, PUT_OFF = CONSTANTS["kNoMask"], CONSTANTS["kSettled"], CONSTANTS["kPutOff"]
NO_SNAPSHOT = CONSTANTS["kNoSnapshot"]
GATE_RUN = CONSTANTS["kGateRun"]
STACK_UNIT = CONSTANTS["kStackUnit"]
JOINED, GATED, STACKED = CONSTANTS["kJoined"], CONSTANTS["kGated"], CONSTANTS["kStacked"]


def record(struct: str) -> np.dtype[Any]:
    fields = [
        (field.name, record(field.kind) if field.kind in STRUCTS else field.kind, field.shape)
        for field in STRUCTS[struct]
    ]
    return np.dtype(fields, align=True)


INDEX = np.dtype("i4")
ROW = record("Row")
STATE_ROW = record("StateRow")
PLACE = record("Place")
PICK = record("Pick")
INTERRUPTION = record("Interruption")
REPLY_STATE = record("ReplyState")
SLOT = record("Slot")
MARKERS = record("Markers")
TOKEN_TEXT = record("TokenText")
OUTCOME = record("Outcome")
SCORES = record("Scores")
